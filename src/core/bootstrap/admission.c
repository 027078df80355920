#include "core/bootstrap/admission.h"

#include "core/bootstrap/socks.h"

/* That have not knocked, and beyond one for each peer that have. The oldest makes room. */
enum { MOST_VISITORS = 128 };

static void warn_once(struct ferry_mesh *mesh, const char *what)
{
    ferry_log(mesh->has_warned_of_caller ? FERRY_LOG_DEBUG : FERRY_LOG_WARN, "rank %d %s: %s",
              mesh->config.self.rank, what, ferry_last_error());
    mesh->has_warned_of_caller = true;
}

static void evict_oldest_visitor(struct ferry_mesh *mesh, bool has_knocked)
{
    struct ferry_line *oldest = NULL;
    for (struct ferry_line *line = mesh->lines; line; line = line->next)
        if (line->peer < 0 && line->claimant < 0 && line->has_knocked == has_knocked)
            oldest = line;
    if (oldest)
        ferry_line_drop(mesh, oldest);
}

bool ferry_admission_accept(struct ferry_mesh *mesh, int listener)
{
    struct ferry_line *line = NULL;
    int fd = -1;
    int status = ferry_socket_accept(listener, &fd);
    if (status == FERRY_AGAIN)
        return true;
    if (status != FERRY_OK || mesh->visitors[false] >= MOST_VISITORS)
        evict_oldest_visitor(mesh, mesh->visitors[false] == 0);
    if (mesh->visitors[true] >= mesh->peer_count + MOST_VISITORS)
        evict_oldest_visitor(mesh, true);
    if (status == FERRY_OK)
        status = ferry_line_add(mesh, fd, &line);
    if (status != FERRY_OK) {
        warn_once(mesh, "keeps a caller waiting");
        return false;
    }
    mesh->visitors[false]++;
    if (ferry_handshake_greet(fd, &line->visit) != FERRY_OK)
        ferry_line_drop(mesh, line);
    return true;
}

static int judge_guest(struct ferry_mesh *mesh, const struct ferry_line *line, int *peer)
{
    struct ferry_pass *pass = NULL;
    for (int guest = mesh->config.self.size; guest < mesh->peer_count && !pass; guest++)
        if (!mesh->peers[guest].gone && ferry_handshake_fits(&line->visit, &mesh->peers[guest].pass)) {
            pass = &mesh->peers[guest].pass;
            *peer = guest;
        }
    int status = ferry_handshake_judge_guest(line->wire.fd, &line->visit, mesh->config.secret, pass);
    if (status == FERRY_OK && pass)
        pass->guests_stay = line->visit.claim.stay;
    return status;
}

static void listen_for_knock(struct ferry_mesh *mesh, struct ferry_line *line)
{
    const struct ferry_mesh_config *config = &mesh->config;
    const bool has_guests = mesh->peer_count > config->self.size;
    if (line->has_knocked)
        return;
    line->has_knocked = ferry_handshake_has_knocked(&line->visit, config->self.key) ||
                        (has_guests && ferry_handshake_has_knocked(&line->visit, config->secret));
    mesh->visitors[false]--;
    mesh->visitors[line->has_knocked]++;
}

static int identify(struct ferry_mesh *mesh, struct ferry_line *line)
{
    int status = ferry_handshake_continue(line->wire.fd, &line->visit);
    int peer = line->visit.claim.from;
    listen_for_knock(mesh, line);
    if (status == FERRY_OK)
        status = peer == FERRY_GUEST ? judge_guest(mesh, line, &peer)
                                     : ferry_handshake_judge(line->wire.fd, &line->visit, &mesh->config.self);
    if (status == FERRY_ERR_DENIED)
        warn_once(mesh, "turned a caller away");
    if (status != FERRY_OK)
        return status;
    mesh->visitors[line->has_knocked]--;
    if (ferry_mesh_is_guest(mesh, peer)) {
        ferry_line_give_to(mesh, line, peer);
    } else {
        line->claimant = peer;
        mesh->peers[peer].arriving++;
    }
    return FERRY_OK;
}

static int hear_confirmation(struct ferry_mesh *mesh, struct ferry_line *line)
{
    const int status = ferry_handshake_hear_confirmation(line->wire.fd);
    if (status == FERRY_OK) {
        mesh->peers[line->claimant].arriving--;
        ferry_line_give_to(mesh, line, line->claimant);
        line->claimant = -1;
    }
    return status;
}

int ferry_admission_continue(struct ferry_mesh *mesh, struct ferry_line *line)
{
    return line->claimant >= 0 ? hear_confirmation(mesh, line) : identify(mesh, line);
}
