#include "core/bootstrap/admission.h"

#include "core/bootstrap/socks.h"

/* That have not knocked, and beyond one for each peer that have. The oldest makes room. */
enum { MOST_VISITORS = 128 };

static void warn_once(struct ferry_oob *oob, const char *what)
{
    ferry_log(oob->has_warned_of_caller ? FERRY_LOG_DEBUG : FERRY_LOG_WARN, "rank %d %s: %s",
              oob->config.self.rank, what, ferry_last_error());
    oob->has_warned_of_caller = true;
}

static void evict_oldest_visitor(struct ferry_oob *oob, bool has_knocked)
{
    struct ferry_line *oldest = NULL;
    for (struct ferry_line *line = oob->lines; line; line = line->next)
        if (line->peer < 0 && line->claimant < 0 && line->has_knocked == has_knocked)
            oldest = line;
    if (oldest)
        ferry_line_drop(oob, oldest);
}

bool ferry_admission_accept(struct ferry_oob *oob, int listener)
{
    struct ferry_line *line = NULL;
    int fd = -1;
    int status = ferry_socket_accept(listener, &fd);
    if (status == FERRY_AGAIN)
        return true;
    if (status != FERRY_OK || oob->visitors[false] >= MOST_VISITORS)
        evict_oldest_visitor(oob, oob->visitors[false] == 0);
    if (oob->visitors[true] >= oob->peer_count + MOST_VISITORS)
        evict_oldest_visitor(oob, true);
    if (status == FERRY_OK)
        status = ferry_line_add(oob, fd, &line);
    if (status != FERRY_OK) {
        warn_once(oob, "keeps a caller waiting");
        return false;
    }
    oob->visitors[false]++;
    if (ferry_handshake_greet(fd, &line->visit) != FERRY_OK)
        ferry_line_drop(oob, line);
    return true;
}

static int judge_added_peer(struct ferry_oob *oob, const struct ferry_line *line, int *peer)
{
    struct ferry_pass *pass = NULL;
    for (int added_peer = oob->config.self.size; added_peer < oob->peer_count && !pass; added_peer++)
        if (!oob->peers[added_peer].gone &&
            ferry_handshake_fits(&line->visit, &oob->peers[added_peer].pass)) {
            pass = &oob->peers[added_peer].pass;
            *peer = added_peer;
        }
    int status = ferry_handshake_judge_added_peer(line->wire.fd, &line->visit, oob->config.secret, pass);
    if (status == FERRY_OK && pass)
        pass->added_peers_stay = line->visit.claim.stay;
    return status;
}

static void listen_for_knock(struct ferry_oob *oob, struct ferry_line *line)
{
    const struct ferry_oob_config *config = &oob->config;
    const bool has_added_peers = oob->peer_count > config->self.size;
    if (line->has_knocked)
        return;
    line->has_knocked = ferry_handshake_has_knocked(&line->visit, config->self.key) ||
                        (has_added_peers && ferry_handshake_has_knocked(&line->visit, config->secret));
    oob->visitors[false]--;
    oob->visitors[line->has_knocked]++;
}

static int identify(struct ferry_oob *oob, struct ferry_line *line)
{
    int status = ferry_handshake_continue(line->wire.fd, &line->visit);
    int peer = line->visit.claim.from;
    listen_for_knock(oob, line);
    if (status == FERRY_OK)
        status = peer == FERRY_ADDED_PEER
                     ? judge_added_peer(oob, line, &peer)
                     : ferry_handshake_judge(line->wire.fd, &line->visit, &oob->config.self);
    if (status == FERRY_ERR_DENIED)
        warn_once(oob, "turned a caller away");
    if (status != FERRY_OK)
        return status;
    oob->visitors[line->has_knocked]--;
    if (ferry_oob_is_added_peer(oob, peer)) {
        ferry_line_give_to(oob, line, peer);
    } else {
        line->claimant = peer;
        oob->peers[peer].arriving++;
    }
    return FERRY_OK;
}

static int hear_confirmation(struct ferry_oob *oob, struct ferry_line *line)
{
    const int status = ferry_handshake_hear_confirmation(line->wire.fd);
    if (status == FERRY_OK) {
        oob->peers[line->claimant].arriving--;
        ferry_line_give_to(oob, line, line->claimant);
        line->claimant = -1;
    }
    return status;
}

int ferry_admission_continue(struct ferry_oob *oob, struct ferry_line *line)
{
    return line->claimant >= 0 ? hear_confirmation(oob, line) : identify(oob, line);
}
