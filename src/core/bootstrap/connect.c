/* Connects to a peer, or says why messages can no longer pass. */
#include <poll.h>
#include <string.h>

#include "base/shortage.h"
#include "core/bootstrap/oob_private.h"
#include "core/bootstrap/root_listener.h"

#define RETRY_NS (10 * FERRY_MS)
#define SLOWEST_RETRY_NS (160 * FERRY_MS) /* an added peer may take minutes to add this rank */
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
    const bool has_gone = peer->gone && !peer->socks && !peer->is_connecting && !peer->unconfirmed;
    /* A firewall refuses too, and so does another node that has the same address. */
    if (has_gone && peer->was_refused && !peer->aborted)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d is out of reach, or gone: tried %s", rank,
                          ferry_attempts_show(&peer->attempts, &peer->addresses).text);
    if (has_gone || (peer->aborted && !may_be_clean_up))
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "rank %d has exited, or has %saborted or destroyed its communicator", rank,
                          ferry_oob_is_added_peer(oob, rank) ? "dropped this one, or has " : "");
    return FERRY_OK;
}

/* Without the lock. A hang-up is FERRY_AGAIN, so that FERRY_ERR_PEER_GONE is a refusal. */
static int run_handshake(const struct ferry_oob *oob, int rank, const struct ferry_added_peer_auth *auth,
                         int fd, uint64_t answer_by, uint64_t deadline, uint64_t *remote_epoch)
{
    bool is_known = true;
    int status = oob->config.asks_bootstrap_root
                     ? ferry_root_listener_select(fd, oob->config.abort_key, answer_by, &is_known)
                     : FERRY_OK;
    if (!is_known && status == FERRY_OK)
        return FERRY_ERR_PEER_GONE;
    if (status == FERRY_OK && !ferry_oob_is_added_peer(oob, rank)) {
        status = ferry_handshake_connect(fd, &oob->config.self, rank, answer_by);
    } else if (status == FERRY_OK) {
        /* An added peer confirms nothing, so it can be left only before it has said its hello. */
        status = answer_by < deadline ? ferry_socket_await(fd, POLLIN, answer_by) : FERRY_OK;
        if (status == FERRY_OK)
            status = ferry_handshake_connect_added_peer(fd, oob->config.secret, auth, deadline, remote_epoch);
    }
    return status == FERRY_ERR_PEER_GONE ? FERRY_AGAIN : status;
}

static int handshake(struct ferry_oob *oob, int rank, int fd, uint64_t answer_by, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_added_peer_auth auth = peer->auth;
    uint64_t remote_epoch = 0;
    peer->connecting_fd = fd;
    pthread_mutex_unlock(&oob->lock);
    const int status = run_handshake(oob, rank, &auth, fd, answer_by, deadline, &remote_epoch);
    pthread_mutex_lock(&oob->lock);
    peer->connecting_fd = 0;
    if (status != FERRY_OK)
        return status;
    /* Under the lock, so that no abort cuts the socket after it. */
    if (!ferry_oob_is_added_peer(oob, rank))
        return ferry_handshake_confirm(fd) == FERRY_OK ? FERRY_OK : FERRY_AGAIN;
    /* Meanwhile the added peer has connected, dropped this rank and added it again. */
    if (peer->auth.remote_epoch != 0 && peer->auth.remote_epoch != remote_epoch)
        return FERRY_AGAIN;
    peer->auth.remote_epoch = remote_epoch;
    return FERRY_OK;
}

static bool is_called_off(const struct ferry_oob *oob, int rank, enum ferry_message_type type,
                          uint64_t deadline)
{
    return is_aborted(oob, type, deadline) ||
           (oob->peers[rank].is_being_dropped && ferry_predates_abort(deadline));
}

/* `is_own_fault` is set if the failure says nothing about the address. */
static int try_address(struct ferry_oob *oob, int rank, const struct ferry_address *address,
                       enum ferry_message_type type, uint64_t deadline, bool *is_own_fault)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const int count = ferry_address_list_count(&peer->addresses);
    const uint64_t connect_by = ferry_attempts_connect_deadline(&peer->attempts, count, deadline);
    struct ferry_sock *sock = NULL;
    int fd = -1;
    pthread_mutex_unlock(&oob->lock);
    int status = ferry_socket_connect(address, connect_by, &fd);
    const bool may_be_own_fault = status == FERRY_OK || ferry_errno_is_shortage();
    pthread_mutex_lock(&oob->lock);
    if (status == FERRY_OK && is_called_off(oob, rank, type, deadline))
        status = FERRY_ERR_TIMEOUT;
    if (status == FERRY_OK)
        status = handshake(oob, rank, fd, ferry_attempts_answer_deadline(&peer->attempts, count, deadline),
                           deadline);
    if (status == FERRY_OK)
        status = ferry_sock_add(oob, fd, &sock);
    else
        ferry_close(&fd);
    if (status == FERRY_OK)
        ferry_sock_assign(oob, sock, rank);
    *is_own_fault = may_be_own_fault && (status == FERRY_ERR_MEMORY || status == FERRY_ERR_SYSTEM);
    return status;
}

static int fail_to_reach(const struct ferry_oob *oob, int rank, const struct ferry_error *error)
{
    const struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_address only = ferry_address_list_at(&peer->addresses, 0);
    if (ferry_address_list_count(&peer->addresses) == 1)
        return ferry_fail(error->status, "cannot reach rank %d at %s: %s", rank,
                          ferry_address_show(&only).text, error->reason);
    return ferry_fail(error->status, "cannot reach rank %d at %s: %s", rank,
                      ferry_attempts_show(&peer->attempts, &peer->addresses).text, error->reason);
}

/* After a round in which every address has failed. `errors` has the first denial, and the first other. */
static int conclude(struct ferry_oob *oob, int rank, const struct ferry_error errors[2])
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const int status = ferry_attempts_conclude(&peer->attempts, ferry_address_list_count(&peer->addresses));
    if (status == FERRY_AGAIN || peer->socks)
        return FERRY_AGAIN;
    if (status != FERRY_ERR_PEER_GONE) {
        struct ferry_error error = errors[status != FERRY_ERR_DENIED];
        error.status = status;
        return fail_to_reach(oob, rank, &error);
    }
    if (!(oob->config.awaits_listeners && rank == 0) && !peer->gone) {
        peer->gone = true;
        peer->was_refused = ferry_address_list_at(&peer->addresses, 0).any.sa_family != AF_UNIX;
    }
    return FERRY_AGAIN;
}

/* Tries each address once. FERRY_AGAIN if another round is worth making, or if the peer counts as gone. */
static int try_connect(struct ferry_oob *oob, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_address_list addresses = peer->addresses;
    struct ferry_error errors[2] = {{FERRY_OK, ""}, {FERRY_OK, ""}};
    if (ferry_address_list_count(&addresses) == 0)
        return ferry_fail(FERRY_ERR_DENIED, "cannot reach rank %d: its address is malformed", rank);
    for (int index = 0; index < ferry_address_list_count(&addresses); index++) {
        const struct ferry_address address = ferry_address_list_at(&addresses, index);
        bool is_own_fault = false;
        if (index > 0 && (peer->socks || is_called_off(oob, rank, type, deadline)))
            return FERRY_AGAIN;
        const int status = try_address(oob, rank, &address, type, deadline, &is_own_fault);
        if (status == FERRY_OK)
            return FERRY_OK;
        if (is_own_fault)
            return ferry_fail(status, "cannot reach rank %d at %s: %s", rank,
                              ferry_address_show(&address).text, ferry_last_error());
        if (memcmp(&addresses, &peer->addresses, sizeof(addresses)) != 0)
            return FERRY_AGAIN;
        if (status != FERRY_AGAIN && status != FERRY_ERR_TIMEOUT && status != FERRY_ERR_PEER_GONE)
            ferry_error_keep(&errors[status != FERRY_ERR_DENIED], status);
        ferry_attempts_note(&peer->attempts, &addresses, index, status);
    }
    return conclude(oob, rank, errors);
}

static int connect_timed_out(const struct ferry_oob *oob, int rank)
{
    const struct ferry_oob_peer *peer = &oob->peers[rank];
    const struct ferry_attempts_text where = ferry_attempts_show(&peer->attempts, &peer->addresses);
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

void ferry_oob_await_change(struct ferry_oob *oob, enum ferry_message_type type, uint64_t deadline)
{
    if (type == FERRY_MESSAGE_USER)
        ferry_cond_wait_interruptibly(&oob->changed, &oob->lock, deadline);
    else /* a set-up call may hold other locks */
        ferry_cond_wait(&oob->changed, &oob->lock, deadline);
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
            ferry_oob_await_change(oob, type, ferry_deadline(RETRY_NS));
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
