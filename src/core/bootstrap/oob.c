/* Creates, aborts and destroys a rank's control sockets, and adds and drops peers. */
#include <stdlib.h>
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
        for (int i = 0; i < 2; i++)
            ferry_close(&(int){config->listeners[i]});
        return ferry_fail_memory("the control sockets");
    }
    made->config = *config;
    made->undelivered = -1;
    made->peer_count = config->self.size;
    for (int rank = 0; rank < config->self.size; rank++)
        made->peers[rank].connecting_fd = -1;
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

void ferry_oob_set_address(struct ferry_oob *oob, int peer, struct ferry_address address)
{
    oob->peers[peer].address = address;
}

int ferry_oob_listen(struct ferry_oob *oob, struct ferry_address *address)
{
    pthread_mutex_lock(&oob->lock);
    int *listener = &oob->config.listeners[1];
    int status = ferry_socket_listen(address, listener);
    if (status == FERRY_OK)
        status = ferry_control_thread_watch_listener(oob, listener);
    if (status != FERRY_OK)
        ferry_close(listener);
    pthread_mutex_unlock(&oob->lock);
    return status;
}

static void interrupt_handshake(const struct ferry_oob_peer *peer)
{
    if (peer->connecting_fd >= 0)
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
    for (int rank = 0; rank < oob->peer_count; rank++)
        ferry_inbox_clear(&oob->peers[rank]);
    ferry_peer_array_destroy(oob->peers, oob->config.self.size, sizeof(*oob->peers));
    for (int i = 0; i < 2; i++)
        ferry_close(&oob->config.listeners[i]);
    ferry_close(&oob->epoll_fd);
    ferry_close(&oob->wake_fd);
    pthread_cond_destroy(&oob->changed);
    pthread_mutex_destroy(&oob->lock);
    free(oob);
}

void ferry_oob_add_peer(struct ferry_oob *oob, int peer, struct ferry_address address,
                        struct ferry_token secret)
{
    pthread_mutex_lock(&oob->lock);
    struct ferry_oob_peer *added_peer = &oob->peers[peer];
    *added_peer = (struct ferry_oob_peer){.address = address,
                                          .connecting_fd = -1,
                                          .waiters = added_peer->waiters,
                                          .auth = {.secret = secret, .epoch = ++oob->last_epoch}};
    oob->peer_count += peer == oob->peer_count;
    pthread_mutex_unlock(&oob->lock);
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
