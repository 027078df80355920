#include "core/bootstrap/connect.h"

#include "base/shortage.h"
#include "core/bootstrap/socks.h"

#define REDIAL_NS (10 * FERRY_MS)

/* Of one attempt, which an abort cannot end. */
#define CONNECT_NS (2 * FERRY_SECOND)

/* A guest may take minutes to add this rank, and a drop must not wait long for one that is out of reach. */
#define SLOWEST_REDIAL_NS (160 * FERRY_MS)
#define DISMISSAL_NS FERRY_SECOND

static bool may_follow_abort(enum ferry_message_type type)
{
    return type == FERRY_MESSAGE_REQUEST || type == FERRY_MESSAGE_REPLY || type == FERRY_MESSAGE_FOUNDING;
}

static bool is_aborted(const struct ferry_mesh *mesh, enum ferry_message_type type, uint64_t deadline)
{
    if (type == FERRY_MESSAGE_FOUNDING)
        return mesh->withdrew_from == mesh->founding;
    return mesh->aborted && (!may_follow_abort(type) || ferry_predates_abort(deadline));
}

/* A rank that is several attempts late must fail each of them at once, or it would never catch up. */
static bool has_withdrawn(const struct ferry_peer *peer, uint64_t founding)
{
    return peer->withdrew_from >= founding && peer->withdrew_from % 2 == founding % 2;
}

/* One that has merely failed, at its deadline say, may be going on with the others. */
static int explain_withdrawal(int rank, int status)
{
    if (status == FERRY_ERR_ABORTED || status == FERRY_ERR_PEER_GONE)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted, or has lost another rank", rank);
    return ferry_fail(FERRY_ERR_REMOTE, "rank %d has given up, with %s", rank, ferry_status_name(status));
}

int ferry_dialler_check(const struct ferry_mesh *mesh, int rank, enum ferry_message_type type,
                        uint64_t deadline)
{
    const struct ferry_peer *peer = &mesh->peers[rank];
    const bool may_be_clean_up = may_follow_abort(type);
    if (is_aborted(mesh, type, deadline))
        return ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
    if (type == FERRY_MESSAGE_FOUNDING && has_withdrawn(peer, mesh->founding))
        return explain_withdrawal(rank, peer->withdrew_for);
    if (peer->leaving && (!may_be_clean_up || !peer->lines))
        return ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", rank);
    if (peer->was_given_up && !peer->lines)
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "the line to rank %d was given up: out of memory for a control message", rank);
    /* A line that is still being dialled or read may hold the peer's last messages. */
    if ((peer->gone && !peer->lines && !peer->dialling && !peer->arriving) ||
        (peer->aborted && !may_be_clean_up))
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "rank %d has exited, or has %saborted or destroyed its communicator", rank,
                          ferry_mesh_is_guest(mesh, rank) ? "dropped this one, or has " : "");
    return FERRY_OK;
}

static int shake_hands(struct ferry_mesh *mesh, int rank, int fd, uint64_t deadline)
{
    struct ferry_peer *peer = &mesh->peers[rank];
    const struct ferry_pass pass = peer->pass;
    uint64_t guests_stay = 0;
    peer->dialled_fd = fd;
    pthread_mutex_unlock(&mesh->lock);
    int status = ferry_mesh_is_guest(mesh, rank)
                     ? ferry_handshake_call_guest(fd, mesh->config.secret, &pass, deadline, &guests_stay)
                     : ferry_handshake_call(fd, &mesh->config.self, rank, deadline);
    pthread_mutex_lock(&mesh->lock);
    peer->dialled_fd = -1;
    if (status == FERRY_OK && !ferry_mesh_is_guest(mesh, rank))
        status = ferry_handshake_confirm(fd); /* under the lock, so that no abort cuts the line after it */
    if (status != FERRY_OK)
        return status;
    /* Meanwhile the guest has called, dropped this rank and added it anew. */
    if (peer->pass.guests_stay != 0 && peer->pass.guests_stay != guests_stay)
        return FERRY_AGAIN;
    peer->pass.guests_stay = guests_stay;
    return FERRY_OK;
}

/* One attempt. FERRY_AGAIN if another is worth making. */
static int dial(struct ferry_mesh *mesh, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_peer *peer = &mesh->peers[rank];
    const uint64_t soon = ferry_deadline(CONNECT_NS);
    int fd = -1;
    pthread_mutex_unlock(&mesh->lock);
    int status = ferry_socket_connect(&peer->address, soon < deadline ? soon : deadline, &fd);
    pthread_mutex_lock(&mesh->lock);
    if (status == FERRY_ERR_PEER_GONE && !(mesh->config.awaits_listeners && rank == 0) && !peer->lines)
        peer->gone = true;
    if (status == FERRY_OK &&
        (is_aborted(mesh, type, deadline) || (peer->leaving && ferry_predates_abort(deadline))))
        status = FERRY_ERR_TIMEOUT;
    if (status == FERRY_OK)
        status = shake_hands(mesh, rank, fd, deadline);
    if (status == FERRY_OK)
        return ferry_lines_adopt(mesh, fd, rank);
    ferry_close(&fd);
    if (status == FERRY_AGAIN || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_TIMEOUT)
        return FERRY_AGAIN;
    return ferry_fail(status, "cannot reach rank %d at %s: %s", rank, ferry_address_show(&peer->address).text,
                      ferry_last_error());
}

static int absent(const struct ferry_mesh *mesh, int rank)
{
    const struct ferry_address_text where = ferry_address_show(&mesh->peers[rank].address);
    if (ferry_mesh_is_guest(mesh, rank))
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "peer %d at %s did not answer, or had not added this rank, before the deadline",
                          rank, where.text);
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank %d is absent: nobody answered at %s before the deadline", rank,
                      where.text);
}

static bool may_pass(struct ferry_mesh *mesh, int status, unsigned *tries)
{
    pthread_mutex_unlock(&mesh->lock);
    const bool may = ferry_shortage_may_pass(status, tries);
    pthread_mutex_lock(&mesh->lock);
    return may;
}

int ferry_dialler_connect(struct ferry_mesh *mesh, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_peer *peer = &mesh->peers[rank];
    unsigned tries = 0;
    for (uint64_t next_try = 0, pause_ns = REDIAL_NS;;) {
        int status = ferry_dialler_check(mesh, rank, type, deadline);
        if (status != FERRY_OK || peer->sender)
            return status;
        if (ferry_expired(deadline))
            return absent(mesh, rank);
        if (peer->dialling || peer->lines || !ferry_expired(next_try)) {
            ferry_cond_wait(&mesh->changed, &mesh->lock, ferry_deadline(REDIAL_NS));
            continue;
        }
        peer->dialling = true;
        status = dial(mesh, rank, type, deadline);
        peer->dialling = false;
        pthread_cond_broadcast(&mesh->changed);
        if (status != FERRY_OK && status != FERRY_AGAIN && !may_pass(mesh, status, &tries))
            return status;
        next_try = ferry_deadline(pause_ns);
        if (ferry_mesh_is_guest(mesh, rank) && pause_ns < SLOWEST_REDIAL_NS)
            pause_ns *= 2;
    }
}

void ferry_mesh_dismiss_guest(struct ferry_mesh *mesh, int peer)
{
    struct ferry_peer *guest = &mesh->peers[peer];
    pthread_mutex_lock(&mesh->lock);
    while (guest->dialling)
        pthread_cond_wait(&mesh->changed, &mesh->lock);
    /* Otherwise it could not tell this from an add that is still to come. */
    if (!guest->lines && !guest->gone)
        dial(mesh, peer, FERRY_MESSAGE_REQUEST, ferry_deadline(DISMISSAL_NS));
    ferry_lines_send_abort(mesh, peer);
    pthread_mutex_unlock(&mesh->lock);
}
