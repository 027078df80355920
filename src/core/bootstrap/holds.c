/*
 * Holding a peer's sockets open after its control messages have ended. The end of the stream then tells a
 * rank that has left when this one stops using its memory, even if this one is killed.
 */
#include "core/bootstrap/holds.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/output.h"
#include "core/bootstrap/oob_private.h"

/* The longest that holds delay an exit. A launcher may be waiting for that exit to end the job. */
#define EXIT_WAIT_NS (10 * FERRY_SECOND)

static bool await_end(int fd, uint64_t deadline)
{
    struct pollfd end = {fd, POLLRDHUP, 0};
    while (poll(&end, 1, ferry_ms_until(deadline)) <= 0) {
        if (ferry_expired(deadline))
            return false;
        if (errno == ENOMEM)
            ferry_sleep(FERRY_MS);
    }
    return true;
}

static void hang_up(int *fd)
{
    shutdown(*fd, SHUT_RDWR); /* a forked child may have it too */
    ferry_close(fd);
}

/* ---- With the lock held ---- */

void ferry_holds_take_socket(struct ferry_oob *oob, struct ferry_sock *sock)
{
    struct ferry_oob_peer *peer = sock->peer >= 0 ? &oob->peers[sock->peer] : NULL;
    if (!peer || peer->holds == 0 || oob->is_exiting || peer->held_count == FERRY_COUNT(peer->held_fds))
        return;
    /* If it is this rank that hangs up, the peer has to see that. */
    if (oob->closed || !await_end(sock->framer.fd, 0))
        shutdown(sock->framer.fd, SHUT_WR);
    peer->held_fds[peer->held_count++] = sock->framer.fd;
    sock->framer.fd = -1;
}

void ferry_holds_close(struct ferry_oob_peer *peer)
{
    while (peer->held_count > 0)
        hang_up(&peer->held_fds[--peer->held_count]);
}

void ferry_holds_begin_exit(struct ferry_oob *oob)
{
    bool has_holds = false;
    oob->is_exiting = true;
    for (int rank = 0; rank < oob->config.self.size; rank++) {
        has_holds |= oob->peers[rank].holds > 0;
        ferry_holds_close(&oob->peers[rank]);
    }
    /* Without an abort, this rank may still be writing to peers that would take it for gone. */
    oob->awaits_holders = has_holds && oob->aborted;
    if (!oob->awaits_holders)
        return;
    for (int rank = 0; rank < oob->peer_count; rank++) {
        struct ferry_oob_peer *peer = &oob->peers[rank];
        peer->gone |= rank != oob->config.self.rank; /* which also ends sockets that come later */
        for (const struct ferry_sock *sock = peer->socks; sock; sock = sock->next_of_peer)
            shutdown(sock->framer.fd, SHUT_WR);
    }
}

bool ferry_holds_allow_exit(const struct ferry_oob *oob)
{
    for (int rank = 0; rank < oob->config.self.size; rank++)
        if (oob->peers[rank].holds > 0 && oob->peers[rank].socks)
            return false;
    return true;
}

/* ---- Holding ---- */

void ferry_oob_hold(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    oob->peers[peer].holds++;
    pthread_mutex_unlock(&oob->lock);
}

void ferry_oob_release_hold(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    if (--oob->peers[peer].holds == 0)
        ferry_holds_close(&oob->peers[peer]);
    pthread_mutex_unlock(&oob->lock);
}

/* ---- Being held ---- */

int ferry_oob_take_holders(struct ferry_oob *oob, struct ferry_holders *holders)
{
    size_t count = 0;
    for (int rank = 0; rank < oob->config.self.size; rank++)
        count += oob->peers[rank].held_count;
    *holders = (struct ferry_holders){calloc(count + 1, sizeof(int)), 0, oob->config.timeout_ns};
    if (!holders->fds)
        return ferry_fail_memory("the peers' sockets");
    for (struct ferry_oob_peer *peer = oob->peers; peer < oob->peers + oob->config.self.size; peer++)
        while (peer->held_count > 0) {
            const int fd = peer->held_fds[--peer->held_count];
            shutdown(fd, SHUT_WR); /* this rank's own hold */
            holders->fds[holders->count++] = fd;
        }
    return FERRY_OK;
}

bool ferry_holders_await(const struct ferry_holders *holders, uint64_t deadline)
{
    for (size_t i = 0; i < holders->count; i++)
        if (!await_end(holders->fds[i], deadline))
            return false;
    return true;
}

void ferry_holders_close(struct ferry_holders *holders)
{
    while (holders->count > 0)
        hang_up(&holders->fds[--holders->count]);
    free(holders->fds);
    holders->fds = NULL;
}

/* ---- For the exiting thread ---- */

bool ferry_lock_at_exit(pthread_mutex_t *lock, uint64_t deadline)
{
    while (pthread_mutex_trylock(lock) != 0) {
        if (ferry_expired(deadline))
            return false;
        ferry_sleep(FERRY_MS);
    }
    return true;
}

uint64_t ferry_holds_exit_deadline(uint64_t timeout_ns)
{
    static uint64_t began_ns;
    if (began_ns == 0)
        began_ns = ferry_now_ns();
    return began_ns + MIN(timeout_ns, EXIT_WAIT_NS);
}

/* It bypasses the log's callback, since the program's own state is gone by now. */
void ferry_holds_warn_of_exit(void)
{
    if (ferry_log_is_enabled(FERRY_LOG_WARN))
        ferry_print(stderr,
                    "ferry[%d] warning: this process exits before another member has destroyed their team, "
                    "so that member's next multicast access may fault\n",
                    (int)getpid());
}
