#include "core/state/service_thread.h"

#include <assert.h>
#include <string.h>

#include "base/shortage.h"
#include "core/state/comm.h"

/* A healthy library can take seconds to start or end on a busy node, however short the deadline is. */
#define MIN_TIMEOUT_NS (5 * FERRY_SECOND)
#define ABORT_POLL_NS (10 * FERRY_MS)

/* The thread ends after this long without a request. */
#define IDLE_NS (500 * FERRY_MS)

/* The kind of a request that no peer has sent. */
enum { OWN_WORK = FERRY_REQUEST_KINDS };

struct ferry_service_request {
    struct ferry_service_request *next;
    ferry_service_fn *serve;
    int peer;
    struct ferry_header header;
    uint64_t serial;
    uint64_t data[];
};

static_assert(sizeof(struct ferry_service_reply) <= FERRY_MAX_REPLY, "a peer must take the longest reply");

static void answer(ferry_comm *comm, const struct ferry_service_request *request)
{
    struct ferry_service_reply reply = {.fd = -1};
    const int status =
        ferry_status_for_peer(comm, request->serve(comm, request->peer, request->data, &reply));
    const void *data = status == FERRY_OK ? (const void *)&reply.mem_handle : ferry_last_error();
    const struct ferry_header header = {FERRY_MESSAGE_REPLY, status, request->header.tag,
                                        status == FERRY_OK ? reply.bytes : strlen(data)};
    if (request->header.type != FERRY_MESSAGE_REQUEST || !ferry_is_on_this_node(comm, request->peer))
        ferry_close(&reply.fd);
    if (request->header.type == FERRY_MESSAGE_REQUEST)
        ferry_oob_post(comm->oob, request->peer, header, data, reply.fd);
}

static void *run(void *argument)
{
    ferry_comm *comm = argument;
    struct ferry_service_thread *service = &comm->service;
    pthread_mutex_lock(&service->lock);
    while (!service->stops) {
        struct ferry_service_request *request = service->first;
        if (!request) {
            if (ferry_cond_wait(&service->changed, &service->lock, ferry_deadline(IDLE_NS)) ||
                service->first || service->stops)
                continue;
            service->is_running = false;
            pthread_detach(service->thread);
            break;
        }
        pthread_mutex_unlock(&service->lock);
        answer(comm, request);
        pthread_mutex_lock(&service->lock);
        service->first = request->next;
        service->first_since_ns = ferry_now_ns();
        ferry_emergency_free(request);
        pthread_cond_broadcast(&service->changed);
    }
    pthread_mutex_unlock(&service->lock);
    return NULL;
}

/* ---- Handing over work ---- */

static int check_room(const ferry_comm *comm, int peer, ferry_service_fn *kind)
{
    int waiting = 0;
    if (comm->service.is_closed)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d is ending", comm->rank);
    for (const struct ferry_service_request *request = comm->service.first; request; request = request->next)
        waiting += request->peer == peer && request->serve == kind;
    if (waiting >= FERRY_MAX_UNANSWERED)
        return ferry_fail(FERRY_ERR_LIMIT, "rank %d keeps at most %d requests of a peer waiting", comm->rank,
                          FERRY_MAX_UNANSWERED);
    return FERRY_OK;
}

static int start(ferry_comm *comm)
{
    struct ferry_service_thread *service = &comm->service;
    if (!service->has_cond)
        ferry_cond_init(&service->changed);
    service->has_cond = true;
    const int status = ferry_thread_start(&service->thread, "ferry-service", run, comm);
    service->is_running = status == FERRY_OK;
    return status;
}

/* Under the service thread's lock. */
static int enqueue(ferry_comm *comm, ferry_service_fn *serve, int peer, struct ferry_header header,
                   const void *data)
{
    struct ferry_service_thread *service = &comm->service;
    const int status = service->is_running ? FERRY_OK : start(comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_service_request *copy = ferry_emergency_alloc(sizeof(*copy) + header.bytes);
    if (!copy)
        return ferry_fail_memory("a request");
    *copy = (struct ferry_service_request){NULL, serve, peer, header, ++service->last_serial};
    if (header.bytes > 0)
        memcpy(copy->data, data, header.bytes);
    if (!service->first)
        service->first_since_ns = ferry_now_ns();
    *(service->first ? &service->last->next : &service->first) = copy;
    service->last = copy;
    pthread_cond_broadcast(&service->changed);
    return FERRY_OK;
}

int ferry_service_take(ferry_comm *comm, ferry_service_fn *serve, const struct ferry_message *request)
{
    pthread_mutex_lock(&comm->service.lock);
    int status = check_room(comm, request->peer, serve);
    if (status == FERRY_OK)
        status = enqueue(comm, serve, request->peer, request->header, request->data);
    pthread_mutex_unlock(&comm->service.lock);
    return status == FERRY_OK ? FERRY_ANSWERED_LATER : status;
}

void ferry_service_post(ferry_comm *comm, ferry_service_fn *serve, int peer, const void *data, size_t bytes)
{
    const struct ferry_header header = {.type = FERRY_MESSAGE_NOTICE, .code = OWN_WORK, .bytes = bytes};
    pthread_mutex_lock(&comm->service.lock);
    const int status = enqueue(comm, serve, peer, header, data);
    pthread_mutex_unlock(&comm->service.lock);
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

static bool has_work_for(const struct ferry_service_thread *service, int peer, ferry_service_fn *kind,
                         uint64_t last_serial)
{
    const struct ferry_service_request *request = service->first;
    while (request && request->peer != peer && request->serve != kind)
        request = request->next;
    return request && request->serial <= last_serial;
}

int ferry_service_await_by(ferry_comm *comm, int peer, ferry_service_fn *kind, uint64_t deadline)
{
    struct ferry_service_thread *service = &comm->service;
    int status = FERRY_OK;
    pthread_mutex_lock(&service->lock);
    const uint64_t last_serial = service->last_serial;
    while (status == FERRY_OK && has_work_for(service, peer, kind, last_serial)) {
        if (!service->is_closed && atomic_load(&comm->proxy->aborted) && ferry_predates_abort(deadline))
            status = ferry_comm_status(comm);
        else if (ferry_expired(deadline))
            status = fail_late();
        else
            ferry_cond_wait(&service->changed, &service->lock, ferry_deadline(ABORT_POLL_NS));
    }
    pthread_mutex_unlock(&service->lock);
    return status;
}

void ferry_service_await(ferry_comm *comm, int peer, ferry_service_fn *kind)
{
    ferry_service_await_by(comm, peer, kind, FERRY_FOREVER);
}

static bool is_overdue(const ferry_comm *comm)
{
    const uint64_t busy_ns = ferry_now_ns() - comm->service.first_since_ns;
    return busy_ns >= MIN_TIMEOUT_NS && (busy_ns >= comm->timeout_ns || atomic_load(&comm->aborted));
}

int ferry_service_drain(ferry_comm *comm)
{
    struct ferry_service_thread *service = &comm->service;
    int status = FERRY_OK;
    pthread_mutex_lock(&service->lock);
    const uint64_t last_serial = service->last_serial;
    while (status == FERRY_OK && service->first && service->first->serial <= last_serial) {
        if (is_overdue(comm))
            status = fail_late();
        else
            ferry_cond_wait(&service->changed, &service->lock, ferry_deadline(ABORT_POLL_NS));
    }
    pthread_mutex_unlock(&service->lock);
    return status;
}

/* ---- The end ---- */

void ferry_service_close(ferry_comm *comm)
{
    struct ferry_service_thread *service = &comm->service;
    pthread_mutex_lock(&service->lock);
    service->is_closed = true;
    service->last = service->first;
    for (struct ferry_service_request *next; service->last && (next = service->last->next);) {
        if (next->header.code == OWN_WORK) {
            service->last = next;
        } else {
            service->last->next = next->next;
            ferry_emergency_free(next);
        }
    }
    pthread_mutex_unlock(&service->lock);
}

void ferry_service_stop(ferry_comm *comm)
{
    struct ferry_service_thread *service = &comm->service;
    if (!service->has_cond)
        return;
    pthread_mutex_lock(&service->lock);
    const bool is_running = service->is_running;
    service->stops = true;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
    if (is_running)
        pthread_join(service->thread, NULL);
    pthread_cond_destroy(&service->changed);
}
