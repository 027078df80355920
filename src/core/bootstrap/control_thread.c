#include "core/bootstrap/control_thread.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/thread_pool.h"

enum { EVENTS = 64, MESSAGES_PER_TURN = 64 };

/* The thread goes back to the pool once the sockets have been quiet for this long. */
#define QUIET_NS (100 * FERRY_MS)

struct ferry_control {
    struct ferry_pool_task task;
    struct ferry_serving serving;
    uint64_t next_check; /* for silent nodes */
    bool has_ended;      /* set under the lock */
};

static bool is_awaited(const struct ferry_oob *oob, const struct ferry_message *reply)
{
    for (struct ferry_oob_wait *wait = LIST_FIRST(&oob->waits); wait; wait = LIST_NEXT(wait, link))
        if (wait->reply_tag != 0 && wait->reply_tag == reply->header.tag && wait->peer == reply->peer) {
            wait->reply_tag = 0;
            return true;
        }
    return false;
}

static bool is_late(const struct ferry_oob *oob, const struct ferry_message *message)
{
    const struct ferry_header *header = &message->header;
    if (header->type == FERRY_MESSAGE_COLLECTIVE)
        return header->tag < oob->finished && header->tag + 1 != oob->in_doubt;
    return header->type == FERRY_MESSAGE_REPLY && !is_awaited(oob, message);
}

static int dispatch(struct ferry_serving *serving, struct ferry_message *message)
{
    struct ferry_oob *oob = serving->oob;
    struct ferry_oob_peer *peer = &oob->peers[message->peer];
    const enum ferry_message_type type = message->header.type;
    if (type == FERRY_MESSAGE_ABORT) {
        peer->aborted = true;
        oob->has_lost_a_peer |= !ferry_oob_is_added_peer(oob, message->peer);
    }
    if (type == FERRY_MESSAGE_SPLIT_CANCEL) {
        peer->cancelled_split = message->header.tag;
        peer->cancel_status = message->header.code;
    }
    if (type == FERRY_MESSAGE_COLLECTIVE)
        peer->next_allgather = message->header.tag + 1;
    if (type == FERRY_MESSAGE_SPLIT_CANCEL || is_late(oob, message)) {
        ferry_message_destroy(message);
    } else if (type == FERRY_MESSAGE_REQUEST || type == FERRY_MESSAGE_NOTICE || type == FERRY_MESSAGE_ABORT) {
        peer->unanswered++;
        ferry_message_queue_push(&serving->requests, message);
    } else {
        return ferry_inbox_add(peer, message);
    }
    return FERRY_OK;
}

static int read_messages(struct ferry_serving *serving, struct ferry_sock *sock)
{
    struct ferry_message *message = NULL;
    int status = FERRY_OK;
    for (int i = 0; i < MESSAGES_PER_TURN && status == FERRY_OK; i++) {
        status = ferry_framer_read(&sock->framer, &message);
        if (status != FERRY_OK)
            break;
        message->peer = sock->peer;
        message->arrived_ns = ferry_now_ns();
        status = dispatch(serving, message);
    }
    if (status == FERRY_ERR_MEMORY)
        ferry_socks_hang_up(serving->oob, sock->peer);
    else if (status != FERRY_OK && status != FERRY_AGAIN && status != FERRY_ERR_PEER_GONE)
        ferry_log(FERRY_LOG_ERROR, "hanging up on rank %d: %s", sock->peer, ferry_last_error());
    return status;
}

static void handle_event(struct ferry_serving *serving, struct ferry_sock *sock)
{
    struct ferry_oob *oob = serving->oob;
    pthread_mutex_lock(&oob->lock);
    if (sock->lingers) {
        ferry_sock_linger(oob, sock);
        pthread_mutex_unlock(&oob->lock);
        return;
    }
    int status = sock->peer >= 0 ? read_messages(serving, sock) : ferry_handshake_continue(oob, sock);
    int gone = -1;
    if (status == FERRY_OK || status == FERRY_AGAIN)
        ferry_sock_flush(oob, sock);
    else
        gone = ferry_sock_drop(oob, sock);
    pthread_cond_broadcast(&oob->changed);
    pthread_mutex_unlock(&oob->lock);
    if (gone >= 0 && oob->config.callbacks.peer_gone) {
        ferry_serving_answer(serving); /* serve the peer's last requests before reporting its exit */
        oob->config.callbacks.peer_gone(oob->config.callbacks.context, gone, true);
    }
}

static void close_dropped_peers(struct ferry_serving *serving)
{
    struct ferry_oob *oob = serving->oob;
    for (int peer = oob->config.self.size; peer < oob->peer_count; peer++) {
        struct ferry_oob_peer *added_peer = &oob->peers[peer];
        if (!added_peer->must_close)
            continue;
        for (struct ferry_sock *sock = added_peer->socks, *next; sock; sock = next) {
            next = sock->next_of_peer;
            ferry_sock_end(oob, sock);
        }
        ferry_serving_forget(serving, peer);
        added_peer->gone = true;
        added_peer->must_close = false;
    }
    oob->peers_to_close = 0;
    pthread_cond_broadcast(&oob->changed);
}

static void hang_up(struct ferry_serving *serving)
{
    struct ferry_oob *oob = serving->oob;
    for (int i = 0; i < oob->config.listeners.count; i++)
        shutdown(oob->config.listeners.fds[i], SHUT_RDWR);
    ferry_listeners_close(&oob->config.listeners);
    for (struct ferry_sock *sock = oob->socks, *next; sock; sock = next) {
        next = sock->next;
        ferry_sock_end(oob, sock);
    }
    ferry_message_queue_clear(&serving->deferred);
}

/* Their sockets are then read to the end, like any that has closed. Returns when to check again. */
static uint64_t cut_off_silent_nodes(const struct ferry_oob *oob)
{
    const uint64_t silence_ns = oob->config.keepalive_ns;
    for (const struct ferry_sock *sock = oob->socks; sock; sock = sock->next)
        if (ferry_socket_is_unanswered(sock->framer.fd, silence_ns))
            shutdown(sock->framer.fd, SHUT_RDWR);
    return ferry_deadline(silence_ns / 8);
}

/* No event tells of an acknowledgement, so this polls every millisecond. Called with the lock. */
static void await_delivery(struct ferry_oob *oob, uint64_t next_check)
{
    epoll_ctl(oob->epoll_fd, EPOLL_CTL_DEL, oob->wake_fd, NULL);
    while (oob->socks && !ferry_expired(oob->linger_until)) {
        if (ferry_expired(next_check))
            next_check = cut_off_silent_nodes(oob);
        for (struct ferry_sock *sock = oob->socks, *next; sock; sock = next) {
            next = sock->next;
            ferry_sock_linger(oob, sock);
        }
        const bool waits = oob->socks != NULL;
        pthread_mutex_unlock(&oob->lock);
        epoll_wait(oob->epoll_fd, &(struct epoll_event){0}, 1, waits);
        pthread_mutex_lock(&oob->lock);
    }
    while (oob->socks) {
        oob->undelivered = oob->socks->peer;
        ferry_sock_drop(oob, oob->socks);
    }
}

/* Waits for events until the deadline, and handles them. Returns whether there were any. */
static bool take_turn(struct ferry_control *control, uint64_t deadline)
{
    struct ferry_serving *serving = &control->serving;
    struct ferry_oob *oob = serving->oob;
    const struct ferry_listeners *listeners = &oob->config.listeners;
    struct epoll_event events[EVENTS];
    bool has_client = false;
    bool starved = false;
    if (serving->deferred.first && serving->retry_at < deadline)
        deadline = serving->retry_at;
    const int count = epoll_wait(oob->epoll_fd, events, EVENTS, ferry_ms_until(deadline));
    for (int i = 0; i < count; i++) {
        void *what = events[i].data.ptr;
        if (what == listeners)
            has_client = true;
        else if (what)
            handle_event(serving, what);
        else
            eventfd_read(oob->wake_fd, &(eventfd_t){0});
    }
    ferry_serving_answer(serving);

    /* Last, because accepting and dropping peers may free a socket that `events` points to. */
    pthread_mutex_lock(&oob->lock);
    for (int i = 0; i < listeners->count && has_client && !starved; i++)
        starved = !ferry_handshake_accept(oob, listeners->fds[i]);
    if (oob->peers_to_close > 0)
        close_dropped_peers(serving);
    if (ferry_expired(control->next_check))
        control->next_check = cut_off_silent_nodes(oob);
    if (oob->closed) {
        hang_up(serving);
        await_delivery(oob, control->next_check);
        control->has_ended = true;
        pthread_cond_broadcast(&oob->changed);
    }
    pthread_mutex_unlock(&oob->lock);
    if (starved)
        ferry_sleep(10 * FERRY_MS);
    return count > 0;
}

static void run(void *context, bool is_readable)
{
    struct ferry_control *control = context;
    const struct ferry_message_queue *deferred = &control->serving.deferred;
    bool is_busy = is_readable || deferred->first || ferry_expired(control->next_check);
    for (uint64_t wait_ns = 0; is_busy && !control->has_ended; wait_ns = QUIET_NS)
        is_busy = (take_turn(control, ferry_deadline(wait_ns)) || deferred->first) &&
                  ferry_pool_may_block() == FERRY_OK;
}

int ferry_control_thread_watch_listeners(struct ferry_oob *oob, int first)
{
    struct ferry_listeners *listeners = &oob->config.listeners;
    int status = FERRY_OK;
    for (int i = first; i < listeners->count && status == FERRY_OK; i++)
        status = ferry_socks_watch(oob, EPOLL_CTL_ADD, listeners->fds[i], EPOLLIN, listeners);
    return status;
}

int ferry_control_thread_start(struct ferry_oob *oob)
{
    oob->epoll_fd = FERRY_NEW_DESCRIPTOR(epoll_create1(EPOLL_CLOEXEC));
    oob->wake_fd = FERRY_NEW_DESCRIPTOR(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (oob->epoll_fd < 0 || oob->wake_fd < 0)
        return ferry_fail_errno("cannot set up the control thread");
    int status = ferry_socks_watch(oob, EPOLL_CTL_ADD, oob->wake_fd, EPOLLIN, NULL);
    if (status == FERRY_OK)
        status = ferry_control_thread_watch_listeners(oob, 0);
    if (status != FERRY_OK)
        return status;
    oob->control = malloc(sizeof(*oob->control));
    if (!oob->control)
        return ferry_fail_memory("the control thread");
    *oob->control = (struct ferry_control){
        .task = {.run = run, .context = oob->control, .fd = oob->epoll_fd, .name = "ferry-control"},
        .serving.oob = oob,
        .next_check = ferry_deadline(oob->config.keepalive_ns)};
    status = ferry_pool_add(&oob->control->task);
    if (status != FERRY_OK)
        free(oob->control);
    return status;
}

void ferry_control_thread_stop(struct ferry_oob *oob, uint64_t deadline)
{
    pthread_mutex_lock(&oob->lock);
    oob->closed = true;
    oob->linger_until = deadline;
    eventfd_write(oob->wake_fd, 1);
    while (!oob->control->has_ended)
        pthread_cond_wait(&oob->changed, &oob->lock);
    pthread_mutex_unlock(&oob->lock);
    ferry_pool_remove(&oob->control->task);
    free(oob->control);
}
