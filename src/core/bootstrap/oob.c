#include "core/bootstrap/oob.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "core/bootstrap/control_thread.h"
#include "core/bootstrap/inbox.h"
#include "core/bootstrap/oob_list.h"
#include "core/bootstrap/socks.h"

static size_t peer_array_bytes(int ranks, size_t entry_bytes)
{
    return ((size_t)ranks + FERRY_MAX_GUESTS) * entry_bytes;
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

int ferry_mesh_create(const struct ferry_mesh_config *config, struct ferry_mesh **mesh)
{
    struct ferry_mesh *made = calloc(1, sizeof(*made));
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
        made->peers[rank].dialled_fd = -1;
    pthread_mutex_init(&made->lock, NULL);
    ferry_cond_init(&made->changed);
    int status = ferry_switchboard_start(made);
    if (status != FERRY_OK) {
        ferry_mesh_destroy(made);
        return status;
    }
    ferry_meshes_add(made);
    *mesh = made;
    return FERRY_OK;
}

void ferry_mesh_set_address(struct ferry_mesh *mesh, int peer, struct ferry_address address)
{
    mesh->peers[peer].address = address;
}

int ferry_mesh_listen(struct ferry_mesh *mesh, struct ferry_address *address)
{
    pthread_mutex_lock(&mesh->lock);
    int *listener = &mesh->config.listeners[1];
    int status = ferry_socket_listen(address, listener);
    if (status == FERRY_OK)
        status = ferry_switchboard_watch_listener(mesh, listener);
    if (status != FERRY_OK)
        ferry_close(listener);
    pthread_mutex_unlock(&mesh->lock);
    return status;
}

static void withdraw(struct ferry_mesh *mesh, int status)
{
    if (mesh->founding == 0 || mesh->withdrew_from == mesh->founding)
        return;
    mesh->withdrew_from = mesh->founding;
    mesh->withdrew_for = status;
    for (int rank = 0; rank < mesh->config.self.size; rank++) {
        if (mesh->peers[rank].dialled_fd >= 0)
            shutdown(mesh->peers[rank].dialled_fd, SHUT_RDWR);
        ferry_lines_send_withdrawal(mesh, rank);
    }
}

void ferry_mesh_begin_founding(struct ferry_mesh *mesh, uint64_t number)
{
    pthread_mutex_lock(&mesh->lock);
    mesh->founding = number;
    pthread_mutex_unlock(&mesh->lock);
}

void ferry_mesh_end_founding(struct ferry_mesh *mesh, int status)
{
    pthread_mutex_lock(&mesh->lock);
    if (status != FERRY_OK)
        withdraw(mesh, status);
    mesh->founding = 0;
    pthread_mutex_unlock(&mesh->lock);
}

void ferry_mesh_abort(struct ferry_mesh *mesh)
{
    pthread_mutex_lock(&mesh->lock);
    withdraw(mesh, FERRY_ERR_ABORTED);
    for (int rank = 0; rank < mesh->peer_count && !mesh->aborted; rank++) {
        if (mesh->peers[rank].dialled_fd >= 0)
            shutdown(mesh->peers[rank].dialled_fd, SHUT_RDWR);
        ferry_lines_send_abort(mesh, rank);
    }
    mesh->aborted = true;
    pthread_cond_broadcast(&mesh->changed);
    pthread_mutex_unlock(&mesh->lock);
}

int ferry_mesh_outlive_id(struct ferry_mesh *mesh)
{
    ferry_meshes_forget_id(mesh);
    pthread_mutex_lock(&mesh->lock);
    const bool is_aborted = mesh->aborted;
    pthread_mutex_unlock(&mesh->lock);
    return is_aborted ? ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted") : FERRY_OK;
}

static void stop_thread(struct ferry_mesh *mesh, uint64_t deadline)
{
    ferry_meshes_remove(mesh);
    pthread_mutex_lock(&mesh->lock);
    mesh->closed = true;
    mesh->linger_until = deadline;
    pthread_mutex_unlock(&mesh->lock);
    eventfd_write(mesh->wake_fd, 1);
    pthread_join(mesh->thread, NULL);
}

int ferry_mesh_close(struct ferry_mesh *mesh, uint64_t deadline)
{
    stop_thread(mesh, deadline);
    if (mesh->undelivered >= 0)
        return ferry_fail(FERRY_ERR_TIMEOUT,
                          "what was sent to rank %d had not all arrived by the deadline (FERRY_TIMEOUT_MS)",
                          mesh->undelivered);
    return FERRY_OK;
}

void ferry_mesh_halt(struct ferry_mesh *mesh)
{
    stop_thread(mesh, 0);
}

void ferry_mesh_destroy(struct ferry_mesh *mesh)
{
    for (int rank = 0; rank < mesh->peer_count; rank++)
        ferry_inbox_clear(&mesh->peers[rank]);
    ferry_peer_array_destroy(mesh->peers, mesh->config.self.size, sizeof(*mesh->peers));
    for (int i = 0; i < 2; i++)
        ferry_close(&mesh->config.listeners[i]);
    ferry_close(&mesh->epoll_fd);
    ferry_close(&mesh->wake_fd);
    pthread_cond_destroy(&mesh->changed);
    pthread_mutex_destroy(&mesh->lock);
    free(mesh);
}

/* ---- Guests ---- */

void ferry_mesh_add_guest(struct ferry_mesh *mesh, int peer, struct ferry_address address,
                          struct ferry_token secret)
{
    pthread_mutex_lock(&mesh->lock);
    struct ferry_peer *guest = &mesh->peers[peer];
    *guest = (struct ferry_peer){.address = address,
                                 .dialled_fd = -1,
                                 .callers = guest->callers,
                                 .pass = {.secret = secret, .stay = ++mesh->last_stay}};
    mesh->peer_count += peer == mesh->peer_count;
    pthread_mutex_unlock(&mesh->lock);
}

void ferry_mesh_stop_guest(struct ferry_mesh *mesh, int peer)
{
    pthread_mutex_lock(&mesh->lock);
    mesh->peers[peer].leaving = true;
    if (mesh->peers[peer].dialled_fd >= 0)
        shutdown(mesh->peers[peer].dialled_fd, SHUT_RDWR);
    pthread_cond_broadcast(&mesh->changed);
    pthread_mutex_unlock(&mesh->lock);
}

void ferry_mesh_remove_guest(struct ferry_mesh *mesh, int peer)
{
    struct ferry_peer *guest = &mesh->peers[peer];
    pthread_mutex_lock(&mesh->lock);
    guest->evicted = true;
    mesh->evictions++;
    eventfd_write(mesh->wake_fd, 1);
    while (guest->evicted || guest->callers > 0)
        pthread_cond_wait(&mesh->changed, &mesh->lock);
    ferry_inbox_clear(guest);
    pthread_mutex_unlock(&mesh->lock);
}
