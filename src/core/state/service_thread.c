#include "core/state/service_thread.h"

#include <assert.h>
#include <string.h>

#include "base/shortage.h"
#include "core/state/requests.h"

/* A healthy library can take seconds to start or end on a busy node, however short the deadline is. */
#define LEAST_PATIENCE_NS (5 * FERRY_SECOND)
#define ABORT_POLL_NS (10 * FERRY_MS)

/* The kind of a request that no peer has sent. */
enum { OWN_WORK = FERRY_REQUEST_KINDS };

struct ferry_slow_request {
    struct ferry_slow_request *next;
    ferry_slow_fn *serve;
    int peer;
    struct ferry_header header;
    uint64_t serial;
    uint64_t data[];
};

static_assert(sizeof(struct ferry_slow_reply) <= FERRY_MAX_REPLY, "a peer must take the longest reply");
static_assert(sizeof(struct ferry_connect_request) <= FERRY_MAX_REQUEST, "and the longest request");

static void answer(ferry_comm *comm, const struct ferry_slow_request *request)
{
    struct ferry_slow_reply reply = {.fd = -1};
    const int status =
        ferry_status_for_peer(comm, request->serve(comm, request->peer, request->data, &reply));
    const void *data = status == FERRY_OK ? (const void *)&reply.offer : ferry_last_error();
    const struct ferry_header header = {FERRY_MESSAGE_REPLY, status, request->header.tag,
                                        status == FERRY_OK ? reply.bytes : strlen(data)};
    if (request->header.type != FERRY_MESSAGE_REQUEST || !ferry_is_on_this_node(comm, request->peer))
        ferry_close(&reply.fd);
    if (request->header.type == FERRY_MESSAGE_REQUEST)
        ferry_mesh_post(comm->mesh, request->peer, header, data, reply.fd);
}

static void *run(void *argument)
{
    ferry_comm *comm = argument;
    struct ferry_clerk *clerk = &comm->clerk;
    pthread_mutex_lock(&clerk->lock);
    while (!clerk->stops) {
        struct ferry_slow_request *request = clerk->first;
        if (!request) {
            pthread_cond_wait(&clerk->changed, &clerk->lock);
            continue;
        }
        pthread_mutex_unlock(&clerk->lock);
        answer(comm, request);
        pthread_mutex_lock(&clerk->lock);
        clerk->first = request->next;
        clerk->first_since_ns = ferry_now_ns();
        ferry_reserve_free(request);
        pthread_cond_broadcast(&clerk->changed);
    }
    pthread_mutex_unlock(&clerk->lock);
    return NULL;
}

/* ---- Handing over work ---- */

static int check_room(const ferry_comm *comm, int peer, ferry_slow_fn *kind)
{
    int waiting = 0;
    if (comm->clerk.is_closed)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d is ending", comm->rank);
    for (const struct ferry_slow_request *request = comm->clerk.first; request; request = request->next)
        waiting += request->peer == peer && request->serve == kind;
    if (waiting >= FERRY_MAX_UNANSWERED)
        return ferry_fail(FERRY_ERR_LIMIT, "rank %d keeps at most %d requests of a peer waiting", comm->rank,
                          FERRY_MAX_UNANSWERED);
    return FERRY_OK;
}

static int start(ferry_comm *comm)
{
    struct ferry_clerk *clerk = &comm->clerk;
    ferry_cond_init(&clerk->changed);
    const int status = ferry_thread_start(&clerk->thread, "ferry-clerk", run, comm);
    clerk->started = status == FERRY_OK;
    if (!clerk->started)
        pthread_cond_destroy(&clerk->changed);
    return status;
}

/* Under the clerk's lock. */
static int enqueue(ferry_comm *comm, ferry_slow_fn *serve, int peer, struct ferry_header header,
                   const void *data)
{
    struct ferry_clerk *clerk = &comm->clerk;
    const int status = clerk->started ? FERRY_OK : start(comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_slow_request *copy = ferry_reserve_alloc(sizeof(*copy) + header.bytes);
    if (!copy)
        return ferry_fail_memory("a request");
    *copy = (struct ferry_slow_request){NULL, serve, peer, header, ++clerk->last_serial};
    if (header.bytes > 0)
        memcpy(copy->data, data, header.bytes);
    if (!clerk->first)
        clerk->first_since_ns = ferry_now_ns();
    *(clerk->first ? &clerk->last->next : &clerk->first) = copy;
    clerk->last = copy;
    pthread_cond_broadcast(&clerk->changed);
    return FERRY_OK;
}

int ferry_clerk_take(ferry_comm *comm, ferry_slow_fn *serve, const struct ferry_message *request)
{
    pthread_mutex_lock(&comm->clerk.lock);
    int status = check_room(comm, request->peer, serve);
    if (status == FERRY_OK)
        status = enqueue(comm, serve, request->peer, request->header, request->data);
    pthread_mutex_unlock(&comm->clerk.lock);
    return status == FERRY_OK ? FERRY_ANSWERED_LATER : status;
}

void ferry_clerk_post(ferry_comm *comm, ferry_slow_fn *serve, int peer, const void *data, size_t bytes)
{
    const struct ferry_header header = {.type = FERRY_MESSAGE_NOTICE, .code = OWN_WORK, .bytes = bytes};
    pthread_mutex_lock(&comm->clerk.lock);
    const int status = enqueue(comm, serve, peer, header, data);
    pthread_mutex_unlock(&comm->clerk.lock);
    if (status != FERRY_OK)
        serve(comm, peer, data, NULL);
}

/* ---- Waiting for it ---- */

static int fail_late(void)
{
    return ferry_fail(FERRY_ERR_TIMEOUT,
                      "a call of a network library or of the driver had not returned by the "
                      "deadline (FERRY_TIMEOUT_MS)");
}

static bool has_work_for(const struct ferry_clerk *clerk, int peer, ferry_slow_fn *kind, uint64_t last_serial)
{
    const struct ferry_slow_request *request = clerk->first;
    while (request && request->peer != peer && request->serve != kind)
        request = request->next;
    return request && request->serial <= last_serial;
}

int ferry_clerk_await_by(ferry_comm *comm, int peer, ferry_slow_fn *kind, uint64_t deadline)
{
    struct ferry_clerk *clerk = &comm->clerk;
    int status = FERRY_OK;
    pthread_mutex_lock(&clerk->lock);
    const uint64_t last_serial = clerk->last_serial;
    while (status == FERRY_OK && has_work_for(clerk, peer, kind, last_serial)) {
        if (!clerk->is_closed && atomic_load(&comm->proxy->aborted) && ferry_predates_abort(deadline))
            status = ferry_comm_status(comm);
        else if (ferry_expired(deadline))
            status = fail_late();
        else
            ferry_cond_wait(&clerk->changed, &clerk->lock, ferry_deadline(ABORT_POLL_NS));
    }
    pthread_mutex_unlock(&clerk->lock);
    return status;
}

void ferry_clerk_await(ferry_comm *comm, int peer, ferry_slow_fn *kind)
{
    ferry_clerk_await_by(comm, peer, kind, FERRY_FOREVER);
}

static bool is_overdue(const ferry_comm *comm)
{
    const uint64_t busy_ns = ferry_now_ns() - comm->clerk.first_since_ns;
    return busy_ns >= LEAST_PATIENCE_NS && (busy_ns >= comm->timeout_ns || atomic_load(&comm->rails.aborted));
}

int ferry_clerk_drain(ferry_comm *comm)
{
    struct ferry_clerk *clerk = &comm->clerk;
    int status = FERRY_OK;
    pthread_mutex_lock(&clerk->lock);
    const uint64_t last_serial = clerk->last_serial;
    while (status == FERRY_OK && clerk->first && clerk->first->serial <= last_serial) {
        if (is_overdue(comm))
            status = fail_late();
        else
            ferry_cond_wait(&clerk->changed, &clerk->lock, ferry_deadline(ABORT_POLL_NS));
    }
    pthread_mutex_unlock(&clerk->lock);
    return status;
}

/* ---- The end ---- */

void ferry_clerk_close(ferry_comm *comm)
{
    struct ferry_clerk *clerk = &comm->clerk;
    pthread_mutex_lock(&clerk->lock);
    clerk->is_closed = true;
    clerk->last = clerk->first;
    for (struct ferry_slow_request *next; clerk->last && (next = clerk->last->next);) {
        if (next->header.code == OWN_WORK) {
            clerk->last = next;
        } else {
            clerk->last->next = next->next;
            ferry_reserve_free(next);
        }
    }
    pthread_mutex_unlock(&clerk->lock);
}

void ferry_clerk_stop(ferry_comm *comm)
{
    struct ferry_clerk *clerk = &comm->clerk;
    if (!clerk->started)
        return;
    pthread_mutex_lock(&clerk->lock);
    clerk->stops = true;
    pthread_cond_broadcast(&clerk->changed);
    pthread_mutex_unlock(&clerk->lock);
    pthread_join(clerk->thread, NULL);
    pthread_cond_destroy(&clerk->changed);
}
