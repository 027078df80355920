#include "core/bootstrap/mesh.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "base/shortage.h"
#include "core/bootstrap/forks.h"
#include "core/bootstrap/switchboard.h"

/* A receiver gives the sender this long to dial, and then dials itself, so that it would see an exit. */
#define DIAL_AFTER_NS (100 * FERRY_MS)
#define REDIAL_NS (10 * FERRY_MS)

/* Of one attempt, which an abort cannot end. */
#define CONNECT_NS (2 * FERRY_SECOND)

/* A guest may take minutes to add this rank, and a drop must not wait long for one that is out of reach. */
#define SLOWEST_REDIAL_NS (160 * FERRY_MS)
#define DISMISSAL_NS FERRY_SECOND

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
    ferry_forks_watch(made);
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
        ferry_switchboard_send_withdrawal(mesh, rank);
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
        ferry_switchboard_send_abort(mesh, rank);
    }
    mesh->aborted = true;
    pthread_cond_broadcast(&mesh->changed);
    pthread_mutex_unlock(&mesh->lock);
}

int ferry_mesh_outlive_id(struct ferry_mesh *mesh)
{
    ferry_forks_forget_id(mesh);
    pthread_mutex_lock(&mesh->lock);
    const bool is_aborted = mesh->aborted;
    pthread_mutex_unlock(&mesh->lock);
    return is_aborted ? ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted") : FERRY_OK;
}

void ferry_mesh_halt(struct ferry_mesh *mesh)
{
    ferry_forks_forget(mesh);
    pthread_mutex_lock(&mesh->lock);
    mesh->closed = true;
    pthread_mutex_unlock(&mesh->lock);
    eventfd_write(mesh->wake_fd, 1);
    pthread_join(mesh->thread, NULL);
}

void ferry_mesh_destroy(struct ferry_mesh *mesh)
{
    for (int rank = 0; rank < mesh->peer_count; rank++)
        ferry_message_queue_clear(&mesh->peers[rank].inbox);
    ferry_peer_array_destroy(mesh->peers, mesh->config.self.size, sizeof(*mesh->peers));
    for (int i = 0; i < 2; i++)
        ferry_close(&mesh->config.listeners[i]);
    ferry_close(&mesh->epoll_fd);
    ferry_close(&mesh->wake_fd);
    pthread_cond_destroy(&mesh->changed);
    pthread_mutex_destroy(&mesh->lock);
    free(mesh);
}

/* The static functions from here on are called with the lock held. */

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

/* One that has merely failed, at its deadline say, may be going on with the others. */
static int explain_withdrawal(int rank, int status)
{
    if (status == FERRY_ERR_ABORTED || status == FERRY_ERR_PEER_GONE)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted, or has lost another rank", rank);
    return ferry_fail(FERRY_ERR_REMOTE, "rank %d has given up, with %s", rank, ferry_status_name(status));
}

static int check_alive(const struct ferry_mesh *mesh, int rank, enum ferry_message_type type,
                       uint64_t deadline)
{
    const struct ferry_peer *peer = &mesh->peers[rank];
    const bool may_be_clean_up = may_follow_abort(type);
    if (is_aborted(mesh, type, deadline))
        return ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
    if (type == FERRY_MESSAGE_FOUNDING && peer->withdrew_from == mesh->founding)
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

static int timed_out(int rank)
{
    return ferry_fail(FERRY_ERR_TIMEOUT, "rank %d did not answer before the deadline (FERRY_TIMEOUT_MS)",
                      rank);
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
        return ferry_switchboard_adopt(mesh, fd, rank);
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

static int connect_to(struct ferry_mesh *mesh, int rank, enum ferry_message_type type, uint64_t deadline)
{
    struct ferry_peer *peer = &mesh->peers[rank];
    unsigned tries = 0;
    for (uint64_t next_try = 0, pause_ns = REDIAL_NS;;) {
        int status = check_alive(mesh, rank, type, deadline);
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

static int await_sent(struct ferry_mesh *mesh, int rank, enum ferry_message_type type, uint64_t number,
                      uint64_t deadline)
{
    const struct ferry_peer *peer = &mesh->peers[rank];
    while (peer->sent < number) {
        int status = check_alive(mesh, rank, type, deadline);
        if (status != FERRY_OK)
            return status;
        if (ferry_expired(deadline))
            return timed_out(rank);
        ferry_cond_wait(&mesh->changed, &mesh->lock, deadline);
    }
    return FERRY_OK;
}

static void begin_call(struct ferry_mesh *mesh, struct ferry_mesh_wait *wait, bool is_listed)
{
    mesh->peers[wait->peer].callers++;
    if (!is_listed)
        return;
    wait->since_ns = wait->since_ns != 0 ? wait->since_ns : ferry_now_ns();
    wait->next = mesh->waits;
    mesh->waits = wait;
}

static void end_call(struct ferry_mesh *mesh, const struct ferry_mesh_wait *wait)
{
    struct ferry_mesh_wait **link = &mesh->waits;
    while (*link && *link != wait)
        link = &(*link)->next;
    if (*link)
        *link = wait->next;
    if (--mesh->peers[wait->peer].callers == 0 && mesh->peers[wait->peer].leaving)
        pthread_cond_broadcast(&mesh->changed);
}

void ferry_mesh_list_waits(struct ferry_mesh *mesh,
                           void (*visit)(void *context, const struct ferry_mesh_wait *wait), void *context)
{
    pthread_mutex_lock(&mesh->lock);
    for (const struct ferry_mesh_wait *wait = mesh->waits; wait; wait = wait->next)
        visit(context, wait);
    pthread_mutex_unlock(&mesh->lock);
}

/* Takes the message, which is NULL if there was no memory for it. */
static int deliver(struct ferry_mesh *mesh, int peer, enum ferry_message_type type,
                   struct ferry_message *message, uint64_t deadline)
{
    struct ferry_mesh_wait wait = {.peer = peer, .type = type};
    pthread_mutex_lock(&mesh->lock);
    begin_call(mesh, &wait, type != FERRY_MESSAGE_REQUEST);
    int status = connect_to(mesh, peer, type, deadline);
    if (status != FERRY_OK) {
        ferry_message_destroy(message);
    } else if (message) {
        status = await_sent(mesh, peer, type, ferry_switchboard_enqueue(mesh, peer, message), deadline);
    } else {
        ferry_switchboard_give_up(mesh, peer);
        status = ferry_fail_memory("a control message");
    }
    end_call(mesh, &wait);
    pthread_mutex_unlock(&mesh->lock);
    return status;
}

int ferry_mesh_send(struct ferry_mesh *mesh, int peer, struct ferry_header header, const void *data,
                    uint64_t deadline)
{
    return deliver(mesh, peer, header.type, ferry_message_create(header, data), deadline);
}

int ferry_mesh_try_send(struct ferry_mesh *mesh, int peer, struct ferry_header header, const void *data,
                        uint64_t deadline)
{
    struct ferry_message *message = ferry_message_create(header, data);
    return message ? deliver(mesh, peer, header.type, message, deadline)
                   : ferry_fail_memory("a control message");
}

void ferry_mesh_post(struct ferry_mesh *mesh, int peer, struct ferry_header header, const void *data, int fd)
{
    struct ferry_message *message = ferry_message_create(header, data);
    if (message) {
        message->fd = fd;
        message->weight = sizeof(*message) + header.bytes + (fd >= 0 ? FERRY_DESCRIPTOR_WEIGHT : 0);
    } else {
        ferry_close(&fd);
    }
    pthread_mutex_lock(&mesh->lock);
    if (!mesh->peers[peer].sender)
        ferry_message_destroy(message);
    else if (message)
        ferry_switchboard_enqueue(mesh, peer, message);
    else
        ferry_switchboard_give_up(mesh, peer);
    pthread_mutex_unlock(&mesh->lock);
}

static struct ferry_message *find(const struct ferry_peer *peer, const struct ferry_header *wanted,
                                  struct ferry_message **before)
{
    *before = NULL;
    for (struct ferry_message *message = peer->inbox.first; message; message = message->next) {
        if (message->header.type == wanted->type && message->header.tag == wanted->tag)
            return message;
        *before = message;
    }
    return NULL;
}

/* Rank 0 gathers in rank order, and must not sit waiting for one rank when a later one will never come. */
static int check_later_ranks(const struct ferry_mesh *mesh, int rank, const struct ferry_header *wanted)
{
    int status = FERRY_OK;
    if (wanted->type != FERRY_MESSAGE_COLLECTIVE || mesh->config.self.rank != 0 || !mesh->has_lost_a_peer)
        return FERRY_OK;
    for (int later = rank + 1; later < mesh->config.self.size && status == FERRY_OK; later++) {
        struct ferry_message *before = NULL;
        if (!find(&mesh->peers[later], wanted, &before))
            status = check_alive(mesh, later, wanted->type, 0);
    }
    return status;
}

static int await_message(struct ferry_mesh *mesh, int rank, struct ferry_header *wanted, uint64_t deadline,
                         struct ferry_message **message)
{
    struct ferry_peer *peer = &mesh->peers[rank];
    const uint64_t dial_at = ferry_deadline(DIAL_AFTER_NS);
    struct ferry_message *before = NULL;
    struct ferry_message *found = NULL;
    while (!(found = find(peer, wanted, &before))) {
        const bool may_dial = !peer->lines && peer->address.length > 0 && dial_at < deadline;
        int status = check_alive(mesh, rank, wanted->type, deadline);
        if (status == FERRY_OK && ferry_expired(deadline))
            status = timed_out(rank);
        if (status == FERRY_OK)
            status = check_later_ranks(mesh, rank, wanted);
        if (status == FERRY_OK && may_dial && ferry_expired(dial_at))
            status = connect_to(mesh, rank, wanted->type, deadline);
        else if (status == FERRY_OK)
            ferry_cond_wait(&mesh->changed, &mesh->lock, may_dial ? dial_at : deadline);
        if (status != FERRY_OK && !find(peer, wanted, &before))
            return status;
    }
    const size_t capacity = wanted->bytes;
    wanted->bytes = found->header.bytes;
    if (wanted->bytes > capacity)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the message from rank %d has %zu bytes, and the capacity is %zu", rank,
                          (size_t)wanted->bytes, capacity);
    *message = ferry_message_queue_take(&peer->inbox, before);
    return FERRY_OK;
}

int ferry_mesh_receive(struct ferry_mesh *mesh, int peer, struct ferry_header *wanted, uint64_t deadline,
                       struct ferry_message **message)
{
    return ferry_mesh_receive_since(mesh, peer, wanted, 0, deadline, message);
}

int ferry_mesh_receive_since(struct ferry_mesh *mesh, int peer, struct ferry_header *wanted,
                             uint64_t since_ns, uint64_t deadline, struct ferry_message **message)
{
    struct ferry_mesh_wait wait = {.peer = peer, .type = wanted->type, .since_ns = since_ns};
    pthread_mutex_lock(&mesh->lock);
    begin_call(mesh, &wait, wanted->type != FERRY_MESSAGE_REPLY);
    int status = await_message(mesh, peer, wanted, deadline, message);
    end_call(mesh, &wait);
    pthread_mutex_unlock(&mesh->lock);
    return status;
}

uint64_t ferry_mesh_first_arrival(struct ferry_mesh *mesh, const struct ferry_header *wanted)
{
    uint64_t first = ferry_now_ns();
    pthread_mutex_lock(&mesh->lock);
    for (int rank = 0; rank < mesh->config.self.size; rank++) {
        struct ferry_message *before = NULL;
        const struct ferry_message *message = find(&mesh->peers[rank], wanted, &before);
        if (message && message->arrived_ns < first)
            first = message->arrived_ns;
    }
    pthread_mutex_unlock(&mesh->lock);
    return first;
}

static int open_reply(struct ferry_message *reply, const struct ferry_request *request)
{
    if (reply->header.code != FERRY_OK)
        return ferry_fail(reply->header.code, "%s", reply->data);
    if (reply->header.bytes > request->reply_bytes ||
        (reply->header.bytes < request->reply_bytes && !request->reply_may_be_shorter))
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", reply->peer);
    if (request->reply_bytes > 0)
        memcpy(request->reply, reply->data, reply->header.bytes);
    if (request->reply_fd) {
        *request->reply_fd = reply->fd;
        reply->fd = -1;
    }
    return FERRY_OK;
}

/* The reply may have come just after the wait for it has ended. */
static void withdraw_question(struct ferry_mesh *mesh, const struct ferry_question *question)
{
    struct ferry_peer *peer = &mesh->peers[question->peer];
    struct ferry_question **link = &mesh->questions;
    struct ferry_message *before = NULL;
    while (*link != question)
        link = &(*link)->next;
    *link = question->next;
    if (find(peer, &(struct ferry_header){.type = FERRY_MESSAGE_REPLY, .tag = question->tag}, &before))
        ferry_message_destroy(ferry_message_queue_take(&peer->inbox, before));
}

static int ask(struct ferry_mesh *mesh, int peer, const struct ferry_request *request, uint64_t deadline,
               bool is_listed)
{
    struct ferry_mesh_wait wait = {.peer = peer, .type = FERRY_MESSAGE_REQUEST};
    pthread_mutex_lock(&mesh->lock);
    const uint64_t tag = ++mesh->last_request;
    struct ferry_question question = {peer, tag, false, mesh->questions};
    mesh->questions = &question;
    begin_call(mesh, &wait, is_listed);
    pthread_mutex_unlock(&mesh->lock);
    struct ferry_header asked = {FERRY_MESSAGE_REQUEST, request->kind, tag, request->bytes};
    struct ferry_header wanted = {FERRY_MESSAGE_REPLY, 0, tag, FERRY_MAX_REPLY};
    struct ferry_message *reply = NULL;
    int status = ferry_mesh_try_send(mesh, peer, asked, request->data, deadline);
    if (status == FERRY_OK)
        status = ferry_mesh_receive(mesh, peer, &wanted, deadline, &reply);
    if (status == FERRY_OK)
        status = open_reply(reply, request);
    ferry_message_destroy(reply);
    pthread_mutex_lock(&mesh->lock);
    withdraw_question(mesh, &question);
    end_call(mesh, &wait);
    pthread_mutex_unlock(&mesh->lock);
    return status;
}

int ferry_mesh_request(struct ferry_mesh *mesh, int peer, const struct ferry_request *request,
                       uint64_t deadline)
{
    return ask(mesh, peer, request, deadline, true);
}

int ferry_mesh_inquire(struct ferry_mesh *mesh, int peer, const struct ferry_request *request,
                       uint64_t deadline)
{
    return ask(mesh, peer, request, deadline, false);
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

void ferry_mesh_dismiss_guest(struct ferry_mesh *mesh, int peer)
{
    struct ferry_peer *guest = &mesh->peers[peer];
    pthread_mutex_lock(&mesh->lock);
    while (guest->dialling)
        pthread_cond_wait(&mesh->changed, &mesh->lock);
    /* Otherwise it could not tell this from an add that is still to come. */
    if (!guest->lines && !guest->gone)
        dial(mesh, peer, FERRY_MESSAGE_REQUEST, ferry_deadline(DISMISSAL_NS));
    ferry_switchboard_send_abort(mesh, peer);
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
    ferry_message_queue_clear(&guest->inbox);
    pthread_mutex_unlock(&mesh->lock);
}
