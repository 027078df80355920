/* Connects to a peer, or says why messages can no longer pass. */
#include "base/shortage.h"
#include "core/bootstrap/oob_private.h"

#define RETRY_NS (10 * FERRY_MS)
#define SLOWEST_RETRY_NS (160 * FERRY_MS) /* an added peer may take minutes to add this rank */
#define CONNECT_NS (2 * FERRY_SECOND)     /* limits one attempt, which an abort cannot interrupt */
#define ANNOUNCE_DROP_NS FERRY_SECOND     /* a drop must not wait long for a peer that is out of reach */

static bool may_follow_abort(enum ferry_message_type type)
{
    return type == FERRY_MESSAGE_REQUEST || type == FERRY_MESSAGE_REPLY || type == FERRY_MESSAGE_SPLIT;
}

static bool is_aborted(const struct ferry_oob *oob, enum ferry_message_type type, uint64_t deadline)
{
    if (type == FERRY_MESSAGE_SPLIT)
        return oob->cancelled_split == oob->split;
    return oob->aborted && (!may_follow_abort(type) || ferry_predates_abort(deadline));
}

/* A rank that is several attempts late must fail each of them at once, or it would never catch up. */
static bool has_cancelled(const struct ferry_oob_peer *peer, uint64_t split)
{
    return peer->cancelled_split >= split && peer->cancelled_split % 2 == split % 2;
}

/* A rank that has only failed, say by a timeout, may go on with the others, and so does not count as gone. */
static int explain_cancel(int rank, int status)
{
    if (status == FERRY_ERR_ABORTED || status == FERRY_ERR_PEER_GONE)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted, or has lost another rank", rank);
    return ferry_fail(FERRY_ERR_REMOTE, "rank %d has given up, with %s", rank, ferry_status_name(status));
}

int ferry_oob_check_peer(const struct ferry_oob *oob, int rank, enum ferry_message_type type,
                         uint64_t deadline)
{
    const struct ferry_oob_peer *peer = &oob->peers[rank];
    const bool may_be_clean_up = may_follow_abort(type);
    if (is_aborted(oob, type, deadline))
        return ferry_fail_aborted();
    if (type == FERRY_MESSAGE_SPLIT && has_cancelled(peer, oob->split))
        return explain_cancel(rank, peer->cancel_status);
    if (peer->is_being_dropped && (!may_be_clean_up || !peer->socks))
        return ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", rank);
    if (peer->has_lost_a_message && !peer->socks)
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "the control socket to rank %d was closed: out of memory for a control message",
                          rank);
    /* A socket that is still being connected or read may hold the peer's last messages. */
    if ((peer->gone && !peer->socks && !peer->is_connecting && !peer->unconfirmed) ||
        (peer->aborted && !may_be_clean_up))
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "rank %d has exited, or has %saborted or destroyed its communicator", rank,
                          ferry_oob_is_added_peer(oob, rank) ? "dropped this one, or has " : "");
    return FERRY_OK;
}

static int handshake(struct ferry_oob *oob, int rank, int fd, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_added_peer_auth auth = peer->auth;
    uint64_t remote_epoch = 0;
    peer->connecting_fd = fd;
    pthread_mutex_unlock(&oob->lock);
    int status =
        ferry_oob_is_added_peer(oob, rank)
            ? ferry_handshake_connect_added_peer(fd, oob->config.secret, &auth, deadline, &remote_epoch)
            : ferry_handshake_connect(fd, &oob->config.self, rank, deadline);
    pthread_mutex_lock(&oob->lock);
    peer->connecting_fd = -1;
    if (status == FERRY_OK && !ferry_oob_is_added_peer(oob, rank))
        status = ferry_handshake_confirm(fd); /* under the lock, so that no abort cuts the socket after it */
    if (status != FERRY_OK)
        return status;
    /* Meanwhile the added peer has connected, dropped this rank and added it again. */
    if (peer->auth.remote_epoch != 0 && peer->auth.remote_epoch != remote_epoch)
        return FERRY_AGAIN;
    peer->auth.remote_epoch = remote_epoch;
    return FERRY_OK;
}

/* One attempt. FERRY_AGAIN if another is worth making. */
static int try_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const uint64_t soon = ferry_deadline(CONNECT_NS);
    int fd = -1;
    pthread_mutex_unlock(&oob->lock);
    int status = ferry_socket_connect(&peer->address, MIN(soon, deadline), &fd);
    pthread_mutex_lock(&oob->lock);
    if (status == FERRY_ERR_PEER_GONE && !(oob->config.awaits_listeners && rank == 0) && !peer->socks)
        peer->gone = true;
    if (status == FERRY_OK &&
        (is_aborted(oob, type, deadline) || (peer->is_being_dropped && ferry_predates_abort(deadline))))
        status = FERRY_ERR_TIMEOUT;
    if (status == FERRY_OK)
        status = handshake(oob, rank, fd, deadline);
    if (status == FERRY_OK) {
        struct ferry_sock *sock = NULL;
        status = ferry_sock_add(oob, fd, &sock);
        if (status == FERRY_OK)
            ferry_sock_assign(oob, sock, rank);
        return status;
    }
    ferry_close(&fd);
    if (status == FERRY_AGAIN || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_TIMEOUT)
        return FERRY_AGAIN;
    return ferry_fail(status, "cannot reach rank %d at %s: %s", rank, ferry_address_show(&peer->address).text,
                      ferry_last_error());
}

static int connect_timed_out(const struct ferry_oob *oob, int rank)
{
    const struct ferry_address_text where = ferry_address_show(&oob->peers[rank].address);
    if (ferry_oob_is_added_peer(oob, rank))
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "peer %d at %s did not answer, or had not added this rank, before the deadline",
                          rank, where.text);
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank %d is absent: nobody answered at %s before the deadline", rank,
                      where.text);
}

static bool should_retry(struct ferry_oob *oob, int status, unsigned *tries)
{
    pthread_mutex_unlock(&oob->lock);
    const bool should = ferry_should_retry(status, tries);
    pthread_mutex_lock(&oob->lock);
    return should;
}

int ferry_oob_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    unsigned tries = 0;
    for (uint64_t next_try = 0, pause_ns = RETRY_NS;;) {
        int status = ferry_oob_check_peer(oob, rank, type, deadline);
        if (status != FERRY_OK || peer->sender)
            return status;
        if (ferry_expired(deadline))
            return connect_timed_out(oob, rank);
        if (peer->is_connecting || peer->socks || !ferry_expired(next_try)) {
            ferry_cond_wait(&oob->changed, &oob->lock, ferry_deadline(RETRY_NS));
            continue;
        }
        peer->is_connecting = true;
        status = try_connect(oob, rank, type, deadline);
        peer->is_connecting = false;
        pthread_cond_broadcast(&oob->changed);
        if (status != FERRY_OK && status != FERRY_AGAIN && !should_retry(oob, status, &tries))
            return status;
        next_try = ferry_deadline(pause_ns);
        if (ferry_oob_is_added_peer(oob, rank) && pause_ns < SLOWEST_RETRY_NS)
            pause_ns *= 2;
    }
}

void ferry_oob_announce_drop(struct ferry_oob *oob, int peer)
{
    struct ferry_oob_peer *added_peer = &oob->peers[peer];
    pthread_mutex_lock(&oob->lock);
    while (added_peer->is_connecting)
        pthread_cond_wait(&oob->changed, &oob->lock);
    /* Without a message, the peer would keep waiting for this rank to add it. */
    if (!added_peer->socks && !added_peer->gone)
        try_connect(oob, peer, FERRY_MESSAGE_REQUEST, ferry_deadline(ANNOUNCE_DROP_NS));
    ferry_socks_announce(oob, peer, FERRY_MESSAGE_ABORT);
    pthread_mutex_unlock(&oob->lock);
}
