/* Creates, aborts and destroys a rank's control sockets, and adds and drops peers. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "core/bootstrap/allgather.h"
#include "core/bootstrap/control_thread.h"

static size_t peer_array_bytes(int ranks, size_t entry_bytes)
{
    return ((size_t)ranks + FERRY_MAX_ADDED_PEERS) * entry_bytes;
}

void *ferry_peer_array_create(int ranks, size_t entry_bytes)
{
    const size_t bytes = peer_array_bytes(ranks, entry_bytes);
    void *array =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (array == MAP_FAILED)
        return NULL;
    madvise(array, bytes, MADV_NOHUGEPAGE);
    return array;
}

void ferry_peer_array_destroy(void *array, int ranks, size_t entry_bytes)
{
    if (array)
        munmap(array, peer_array_bytes(ranks, entry_bytes));
}

int ferry_oob_create(const struct ferry_oob_config *config, struct ferry_oob **oob)
{
    struct ferry_oob *made = calloc(1, sizeof(*made));
    if (made)
        made->peers = ferry_peer_array_create(config->self.size, sizeof(*made->peers));
    if (!made || !made->peers) {
        free(made);
        struct ferry_listeners listeners = config->listeners;
        ferry_listeners_close(&listeners);
        return ferry_fail_memory("the control sockets");
    }
    made->config = *config;
    made->undelivered = -1;
    made->peer_count = config->self.size;
    pthread_mutex_init(&made->lock, NULL);
    ferry_cond_init(&made->changed);
    int status = ferry_control_thread_start(made);
    if (status != FERRY_OK) {
        made->closed = true;
        ferry_oob_destroy(made);
        return status;
    }
    ferry_oob_list_add(made);
    *oob = made;
    return FERRY_OK;
}

void ferry_oob_set_addresses(struct ferry_oob *oob, int peer, struct ferry_address_list addresses)
{
    pthread_mutex_lock(&oob->lock);
    oob->peers[peer].addresses = addresses;
    oob->peers[peer].attempts = (struct ferry_attempts){{0}, 0, 0};
    pthread_mutex_unlock(&oob->lock);
}

struct ferry_attempts_text ferry_oob_show_addresses(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    const struct ferry_attempts_text shown =
        ferry_attempts_show(&oob->peers[peer].attempts, &oob->peers[peer].addresses);
    pthread_mutex_unlock(&oob->lock);
    return shown;
}

static void close_listener(struct ferry_oob *oob, int index)
{
    struct ferry_listeners *listeners = &oob->config.listeners;
    epoll_ctl(oob->epoll_fd, EPOLL_CTL_DEL, listeners->fds[index], NULL);
    ferry_close(&listeners->fds[index]);
    listeners->fds[index] = listeners->fds[--listeners->count];
}

int ferry_oob_listen(struct ferry_oob *oob, struct ferry_address_list *addresses)
{
    struct ferry_listeners *listeners = &oob->config.listeners;
    pthread_mutex_lock(&oob->lock);
    const int before = listeners->count;
    int status = ferry_listeners_open(listeners, addresses);
    if (status == FERRY_OK)
        status = ferry_control_thread_watch_listeners(oob, before);
    while (status != FERRY_OK && listeners->count > before)
        close_listener(oob, before);
    pthread_mutex_unlock(&oob->lock);
    return status;
}

void ferry_oob_listen_only_at(struct ferry_oob *oob, const struct ferry_address_list *addresses)
{
    pthread_mutex_lock(&oob->lock);
    for (int index = oob->config.listeners.count - 1; index >= 0; index--) {
        const struct ferry_address own = ferry_address_of_socket(oob->config.listeners.fds[index], false);
        if (own.length > 0 && own.any.sa_family != AF_UNIX && ferry_address_list_find(addresses, &own) < 0)
            close_listener(oob, index);
    }
    pthread_mutex_unlock(&oob->lock);
}

void ferry_oob_socket_ends(struct ferry_oob *oob, int peer, struct ferry_address *own,
                           struct ferry_address *remote)
{
    pthread_mutex_lock(&oob->lock);
    const struct ferry_sock *sock = oob->peers[peer].sender;
    *own = ferry_address_of_socket(sock ? sock->framer.fd : -1, false);
    if (remote)
        *remote = ferry_address_of_socket(sock ? sock->framer.fd : -1, true);
    pthread_mutex_unlock(&oob->lock);
}

static void interrupt_handshake(const struct ferry_oob_peer *peer)
{
    if (peer->connecting_fd > 0)
        shutdown(peer->connecting_fd, SHUT_RDWR);
}

static void cancel_split(struct ferry_oob *oob, int status)
{
    if (oob->split == 0 || oob->cancelled_split == oob->split)
        return;
    oob->cancelled_split = oob->split;
    oob->cancel_status = status;
    for (int rank = 0; rank < oob->config.self.size; rank++) {
        interrupt_handshake(&oob->peers[rank]);
        ferry_socks_announce(oob, rank, FERRY_MESSAGE_SPLIT_CANCEL);
    }
}

void ferry_oob_begin_split(struct ferry_oob *oob, uint64_t number)
{
    pthread_mutex_lock(&oob->lock);
    oob->split = number;
    pthread_mutex_unlock(&oob->lock);
}

void ferry_oob_end_split(struct ferry_oob *oob, int status)
{
    pthread_mutex_lock(&oob->lock);
    if (status != FERRY_OK)
        cancel_split(oob, status);
    oob->split = 0;
    pthread_mutex_unlock(&oob->lock);
}

int ferry_oob_check_split(struct ferry_oob *oob)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&oob->lock);
    for (int rank = 0; rank < oob->config.self.size && status == FERRY_OK && oob->split != 0; rank++)
        status = ferry_oob_check_peer(oob, rank, FERRY_MESSAGE_SPLIT, 0);
    pthread_mutex_unlock(&oob->lock);
    return status;
}

void ferry_oob_abort(struct ferry_oob *oob)
{
    pthread_mutex_lock(&oob->lock);
    cancel_split(oob, FERRY_ERR_ABORTED);
    for (int rank = 0; rank < oob->peer_count && !oob->aborted; rank++) {
        interrupt_handshake(&oob->peers[rank]);
        ferry_socks_announce(oob, rank, FERRY_MESSAGE_ABORT);
    }
    oob->aborted = true;
    pthread_cond_broadcast(&oob->changed);
    pthread_mutex_unlock(&oob->lock);
}

static void stop_thread(struct ferry_oob *oob, uint64_t deadline)
{
    ferry_oob_list_remove(oob);
    ferry_control_thread_stop(oob, deadline);
}

int ferry_oob_close(struct ferry_oob *oob, uint64_t deadline)
{
    stop_thread(oob, deadline);
    if (oob->undelivered >= 0)
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "what was sent to rank %d had not all arrived by the deadline (FERRY_TIMEOUT_MS)",
                          oob->undelivered);
    return FERRY_OK;
}

void ferry_oob_destroy(struct ferry_oob *oob)
{
    if (!oob->closed)
        stop_thread(oob, 0);
    for (int rank = 0; rank < oob->peer_count; rank++) {
        ferry_inbox_clear(&oob->peers[rank]);
        ferry_holds_close(&oob->peers[rank]);
    }
    ferry_peer_array_destroy(oob->peers, oob->config.self.size, sizeof(*oob->peers));
    ferry_listeners_close(&oob->config.listeners);
    ferry_close(&oob->epoll_fd);
    ferry_close(&oob->wake_fd);
    pthread_cond_destroy(&oob->changed);
    pthread_mutex_destroy(&oob->lock);
    free(oob);
}

void ferry_oob_add_peer(struct ferry_oob *oob, int peer, struct ferry_address_list addresses,
                        struct ferry_token secret)
{
    pthread_mutex_lock(&oob->lock);
    struct ferry_oob_peer *added_peer = &oob->peers[peer];
    *added_peer = (struct ferry_oob_peer){.addresses = addresses,
                                          .waiters = added_peer->waiters,
                                          .auth = {.secret = secret, .epoch = ++oob->last_epoch}};
    oob->peer_count += peer == oob->peer_count;
    pthread_mutex_unlock(&oob->lock);
}

int ferry_oob_route(struct ferry_oob *oob, int peer, struct ferry_address *local, struct ferry_token *key)
{
    pthread_mutex_lock(&oob->lock);
    const struct ferry_sock *sock = oob->peers[peer].sender;
    const struct ferry_token own = oob->config.secret;
    const struct ferry_token theirs = oob->peers[peer].auth.secret;
    *local = ferry_socket_own_address(sock ? sock->framer.fd : -1);
    *key = ferry_oob_is_added_peer(oob, peer)
               ? (struct ferry_token){{own.word[0] ^ theirs.word[0], own.word[1] ^ theirs.word[1]}}
               : oob->config.self.key;
    pthread_mutex_unlock(&oob->lock);
    return sock || peer == oob->config.self.rank
               ? FERRY_OK
               : ferry_fail(FERRY_ERR_PEER_GONE, "its control socket has been closed");
}

void ferry_oob_begin_drop(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    oob->peers[peer].is_being_dropped = true;
    interrupt_handshake(&oob->peers[peer]);
    pthread_cond_broadcast(&oob->changed);
    pthread_mutex_unlock(&oob->lock);
}

void ferry_oob_finish_drop(struct ferry_oob *oob, int peer)
{
    struct ferry_oob_peer *added_peer = &oob->peers[peer];
    pthread_mutex_lock(&oob->lock);
    added_peer->must_close = true;
    oob->peers_to_close++;
    eventfd_write(oob->wake_fd, 1);
    while (added_peer->must_close || added_peer->waiters > 0)
        pthread_cond_wait(&oob->changed, &oob->lock);
    ferry_inbox_clear(added_peer);
    pthread_mutex_unlock(&oob->lock);
}
