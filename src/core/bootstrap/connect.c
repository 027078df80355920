#include "core/bootstrap/connect.h"

#include "base/shortage.h"
#include "core/bootstrap/socks.h"

#define REDIAL_NS (10 * FERRY_MS)

/* Of one attempt, which an abort cannot end. */
#define CONNECT_NS (2 * FERRY_SECOND)

/* An added peer may take minutes to add this rank, and a drop must not wait long for one that is out of
 * reach. */
#define SLOWEST_REDIAL_NS (160 * FERRY_MS)
#define DISMISSAL_NS FERRY_SECOND

static bool may_follow_abort(enum ferry_message_type type)
{
    return type == FERRY_MESSAGE_REQUEST || type == FERRY_MESSAGE_REPLY || type == FERRY_MESSAGE_SPLIT;
}

static bool is_aborted(const struct ferry_oob *oob, enum ferry_message_type type, uint64_t deadline)
{
    if (type == FERRY_MESSAGE_SPLIT)
        return oob->withdrew_from == oob->split;
    return oob->aborted && (!may_follow_abort(type) || ferry_predates_abort(deadline));
}

/* A rank that is several attempts late must fail each of them at once, or it would never catch up. */
static bool has_withdrawn(const struct ferry_oob_peer *peer, uint64_t split)
{
    return peer->withdrew_from >= split && peer->withdrew_from % 2 == split % 2;
}

/* One that has merely failed, at its deadline say, may be going on with the others. */
static int explain_withdrawal(int rank, int status)
{
    if (status == FERRY_ERR_ABORTED || status == FERRY_ERR_PEER_GONE)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted, or has lost another rank", rank);
    return ferry_fail(FERRY_ERR_REMOTE, "rank %d has given up, with %s", rank, ferry_status_name(status));
}

int ferry_dialler_check(const struct ferry_oob *oob, int rank, enum ferry_message_type type,
                        uint64_t deadline)
{
    const struct ferry_oob_peer *peer = &oob->peers[rank];
    const bool may_be_clean_up = may_follow_abort(type);
    if (is_aborted(oob, type, deadline))
        return ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
    if (type == FERRY_MESSAGE_SPLIT && has_withdrawn(peer, oob->split))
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
                          ferry_oob_is_added_peer(oob, rank) ? "dropped this one, or has " : "");
    return FERRY_OK;
}

static int shake_hands(struct ferry_oob *oob, int rank, int fd, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_pass pass = peer->pass;
    uint64_t added_peers_stay = 0;
    peer->dialled_fd = fd;
    pthread_mutex_unlock(&oob->lock);
    int status =
        ferry_oob_is_added_peer(oob, rank)
            ? ferry_handshake_call_added_peer(fd, oob->config.secret, &pass, deadline, &added_peers_stay)
            : ferry_handshake_call(fd, &oob->config.self, rank, deadline);
    pthread_mutex_lock(&oob->lock);
    peer->dialled_fd = -1;
    if (status == FERRY_OK && !ferry_oob_is_added_peer(oob, rank))
        status = ferry_handshake_confirm(fd); /* under the lock, so that no abort cuts the line after it */
    if (status != FERRY_OK)
        return status;
    /* Meanwhile the added peer has called, dropped this rank and added it anew. */
    if (peer->pass.added_peers_stay != 0 && peer->pass.added_peers_stay != added_peers_stay)
        return FERRY_AGAIN;
    peer->pass.added_peers_stay = added_peers_stay;
    return FERRY_OK;
}

/* One attempt. FERRY_AGAIN if another is worth making. */
static int dial(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const uint64_t soon = ferry_deadline(CONNECT_NS);
    int fd = -1;
    pthread_mutex_unlock(&oob->lock);
    int status = ferry_socket_connect(&peer->address, soon < deadline ? soon : deadline, &fd);
    pthread_mutex_lock(&oob->lock);
    if (status == FERRY_ERR_PEER_GONE && !(oob->config.awaits_listeners && rank == 0) && !peer->lines)
        peer->gone = true;
    if (status == FERRY_OK &&
        (is_aborted(oob, type, deadline) || (peer->leaving && ferry_predates_abort(deadline))))
        status = FERRY_ERR_TIMEOUT;
    if (status == FERRY_OK)
        status = shake_hands(oob, rank, fd, deadline);
    if (status == FERRY_OK)
        return ferry_lines_adopt(oob, fd, rank);
    ferry_close(&fd);
    if (status == FERRY_AGAIN || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_TIMEOUT)
        return FERRY_AGAIN;
    return ferry_fail(status, "cannot reach rank %d at %s: %s", rank, ferry_address_show(&peer->address).text,
                      ferry_last_error());
}

static int absent(const struct ferry_oob *oob, int rank)
{
    const struct ferry_address_text where = ferry_address_show(&oob->peers[rank].address);
    if (ferry_oob_is_added_peer(oob, rank))
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "peer %d at %s did not answer, or had not added this rank, before the deadline",
                          rank, where.text);
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank %d is absent: nobody answered at %s before the deadline", rank,
                      where.text);
}

static bool may_pass(struct ferry_oob *oob, int status, unsigned *tries)
{
    pthread_mutex_unlock(&oob->lock);
    const bool may = ferry_shortage_may_pass(status, tries);
    pthread_mutex_lock(&oob->lock);
    return may;
}

int ferry_dialler_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    unsigned tries = 0;
    for (uint64_t next_try = 0, pause_ns = REDIAL_NS;;) {
        int status = ferry_dialler_check(oob, rank, type, deadline);
        if (status != FERRY_OK || peer->sender)
            return status;
        if (ferry_expired(deadline))
            return absent(oob, rank);
        if (peer->dialling || peer->lines || !ferry_expired(next_try)) {
            ferry_cond_wait(&oob->changed, &oob->lock, ferry_deadline(REDIAL_NS));
            continue;
        }
        peer->dialling = true;
        status = dial(oob, rank, type, deadline);
        peer->dialling = false;
        pthread_cond_broadcast(&oob->changed);
        if (status != FERRY_OK && status != FERRY_AGAIN && !may_pass(oob, status, &tries))
            return status;
        next_try = ferry_deadline(pause_ns);
        if (ferry_oob_is_added_peer(oob, rank) && pause_ns < SLOWEST_REDIAL_NS)
            pause_ns *= 2;
    }
}

void ferry_oob_dismiss_added_peer(struct ferry_oob *oob, int peer)
{
    struct ferry_oob_peer *added_peer = &oob->peers[peer];
    pthread_mutex_lock(&oob->lock);
    while (added_peer->dialling)
        pthread_cond_wait(&oob->changed, &oob->lock);
    /* Otherwise it could not tell this from an add that is still to come. */
    if (!added_peer->lines && !added_peer->gone)
        dial(oob, peer, FERRY_MESSAGE_REQUEST, ferry_deadline(DISMISSAL_NS));
    ferry_lines_send_abort(oob, peer);
    pthread_mutex_unlock(&oob->lock);
}
