#include "core/clerk.h"

#include <assert.h>
#include <string.h>

#include "base/shortage.h"
#include "core/requests.h"

struct ferry_slow_request {
    struct ferry_slow_request *next;
    ferry_slow_fn *serve;
    int peer;
    struct ferry_header header;
    uint64_t data[];
};

static_assert(sizeof(struct ferry_slow_reply) <= FERRY_MAX_REPLY, "a peer must take the longest reply");
static_assert(sizeof(struct ferry_connect_request) <= FERRY_MAX_REQUEST, "and the longest request");

static void answer(ferry_comm *comm, const struct ferry_slow_request *request)
{
    struct ferry_slow_reply reply = {.fd = -1};
    const int status = request->serve(comm, request->peer, request->data, &reply);
    const void *data = status == FERRY_OK ? (const void *)&reply.offer : ferry_last_error();
    const struct ferry_header header = {FERRY_MESSAGE_REPLY, status, request->header.tag,
                                        status == FERRY_OK ? reply.bytes : strlen(data)};
    if (request->header.type != FERRY_MESSAGE_REQUEST || !ferry_is_on_this_node(comm, request->peer))
        ferry_close(&reply.fd);
    if (request->header.type == FERRY_MESSAGE_REQUEST)
        ferry_mesh_post(comm->mesh, request->peer, header, data, reply.fd);
}

static void drop_first(struct ferry_clerk *clerk)
{
    struct ferry_slow_request *first = clerk->first;
    clerk->first = first->next;
    ferry_reserve_free(first);
    pthread_cond_broadcast(&clerk->changed);
}

static void *run(void *argument)
{
    ferry_comm *comm = argument;
    struct ferry_clerk *clerk = &comm->clerk;
    pthread_mutex_lock(&clerk->lock);
    while (!clerk->stops) {
        const struct ferry_slow_request *request = clerk->first;
        if (!request) {
            pthread_cond_wait(&clerk->changed, &clerk->lock);
            continue;
        }
        pthread_mutex_unlock(&clerk->lock);
        answer(comm, request);
        pthread_mutex_lock(&clerk->lock);
        drop_first(clerk);
    }
    while (clerk->first)
        drop_first(clerk);
    pthread_mutex_unlock(&clerk->lock);
    return NULL;
}

static int check_room(const ferry_comm *comm, int peer, ferry_slow_fn *kind)
{
    int waiting = 0;
    if (comm->clerk.stops)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d is ending", comm->rank);
    for (const struct ferry_slow_request *request = comm->clerk.first; request; request = request->next)
        waiting += request->peer == peer && request->serve == kind;
    if (waiting >= FERRY_MAX_UNANSWERED)
        return ferry_fail(FERRY_ERR_LIMIT, "rank %d keeps at most %d requests of a peer waiting", comm->rank,
                          FERRY_MAX_UNANSWERED);
    return FERRY_OK;
}

int ferry_clerk_take(ferry_comm *comm, ferry_slow_fn *serve, const struct ferry_message *request)
{
    struct ferry_clerk *clerk = &comm->clerk;
    struct ferry_slow_request *copy = ferry_reserve_alloc(sizeof(*copy) + request->header.bytes);
    if (!copy)
        return ferry_fail_memory("a request");
    *copy = (struct ferry_slow_request){NULL, serve, request->peer, request->header};
    memcpy(copy->data, request->data, request->header.bytes);
    pthread_mutex_lock(&clerk->lock);
    int status = check_room(comm, request->peer, serve);
    if (status == FERRY_OK && !clerk->started)
        status = ferry_thread_start(&clerk->thread, "ferry-clerk", run, comm);
    if (status == FERRY_OK) {
        clerk->started = true;
        *(clerk->first ? &clerk->last->next : &clerk->first) = copy;
        clerk->last = copy;
        pthread_cond_broadcast(&clerk->changed);
    } else {
        ferry_reserve_free(copy);
    }
    pthread_mutex_unlock(&clerk->lock);
    return status == FERRY_OK ? FERRY_ANSWERED_LATER : status;
}

static bool has_work_for(const struct ferry_clerk *clerk, int peer, ferry_slow_fn *kind)
{
    const struct ferry_slow_request *request = clerk->first;
    while (request && request->peer != peer && request->serve != kind)
        request = request->next;
    return request != NULL;
}

void ferry_clerk_await(ferry_comm *comm, int peer, ferry_slow_fn *kind)
{
    struct ferry_clerk *clerk = &comm->clerk;
    pthread_mutex_lock(&clerk->lock);
    while (has_work_for(clerk, peer, kind))
        pthread_cond_wait(&clerk->changed, &clerk->lock);
    pthread_mutex_unlock(&clerk->lock);
}

void ferry_clerk_stop(ferry_comm *comm)
{
    struct ferry_clerk *clerk = &comm->clerk;
    pthread_mutex_lock(&clerk->lock);
    clerk->stops = true;
    pthread_cond_broadcast(&clerk->changed);
    pthread_mutex_unlock(&clerk->lock);
    if (clerk->started)
        pthread_join(clerk->thread, NULL);
}
