/*
 * Making a desk when a peer asks for one. That takes driver calls, which the control thread must not make and
 * the application need not be there for, so each desk is built by a short-lived thread.
 */
#include <stdlib.h>

#include "core/staging.h"
#include "proxy/desk.h"

struct ferry_desk_record {
    struct ferry_desk desk;
    struct ferry_desk_request request;
    const ferry_comm *comm;
    pthread_t builder;
    atomic_bool built; /* what follows is the builder's until then */
    struct ferry_outcome outcome;
    struct ferry_buffer *book;
    bool serves;
    struct ferry_desk_record *next;
};

static void *build(void *argument)
{
    struct ferry_desk_record *record = argument;
    const ferry_comm *comm = record->comm;
    struct ferry_buffer *area = NULL;
    int status = ferry_buffer_create_host(sizeof(struct ferry_order_book), FERRY_NONE, comm->pace.numa_node,
                                          &record->book);
    if (status == FERRY_OK)
        status = record->request.on_gpu ? ferry_buffer_create_gpu(record->request.bytes, comm->gpu, &area)
                                        : ferry_buffer_create_host(record->request.bytes, comm->gpu,
                                                                   comm->pace.numa_node, &area);
    if (area) {
        record->desk.area = ferry_memory_of_buffer(area, comm->gpu);
        record->desk.book = (struct ferry_order_book *)record->book->base;
    } else {
        ferry_buffer_release(record->book);
        record->book = NULL;
    }
    ferry_outcome_keep(&record->outcome, status);
    atomic_store(&record->built, true);
    return NULL;
}

static void free_record(struct ferry_desk_record *record)
{
    ferry_mover_destroy(&record->desk.mover);
    ferry_memory_release(&record->desk.area);
    ferry_buffer_release(record->book);
    free(record);
}

void ferry_desks_free(ferry_comm *comm)
{
    for (struct ferry_desk_record *record; (record = comm->desks);) {
        comm->desks = record->next;
        if (!record->serves)
            pthread_join(record->builder, NULL);
        free_record(record);
    }
}

static int begin_desk(ferry_comm *comm, int peer, const struct ferry_desk_request *request,
                      struct ferry_desk_record **link)
{
    if (comm->proxy->stops)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d is ending", comm->rank);
    if (request->on_gpu && comm->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d has no GPU", comm->rank);
    struct ferry_desk_record *record = calloc(1, sizeof(*record));
    if (!record)
        return ferry_fail_memory("staging");
    record->desk.peer = peer;
    record->request = *request;
    record->comm = comm;
    int status = ferry_staging_create_mover(comm, &record->desk.mover);
    if (status == FERRY_OK)
        status = ferry_thread_start(&record->builder, "ferry-desk", build, record);
    if (status != FERRY_OK) {
        free_record(record);
        return status;
    }
    *link = record;
    return FERRY_AGAIN;
}

/* A desk that could not be built holds no memory, and is forgotten, so that the peer can ask again. */
static int open_desk(ferry_comm *comm, struct ferry_desk_record **link)
{
    struct ferry_desk_record *record = *link;
    if (!atomic_load(&record->built))
        return FERRY_AGAIN;
    pthread_join(record->builder, NULL);
    int status = ferry_outcome_raise(&record->outcome);
    if (status != FERRY_OK) {
        *link = record->next;
        free_record(record);
        return ferry_fail(status, "rank %d cannot make a staging area: %s", comm->rank, ferry_last_error());
    }
    record->serves = true;
    record->desk.next = comm->proxy->desks;
    comm->proxy->desks = &record->desk;
    return FERRY_OK;
}

int ferry_serve_desk(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_desk_request *wanted = request;
    struct ferry_desk_record **link = &comm->desks;
    while (*link &&
           ((*link)->desk.peer != peer || (*link)->request.senders_connection != wanted->senders_connection ||
            (*link)->request.on_gpu != wanted->on_gpu))
        link = &(*link)->next;
    if (!*link)
        return begin_desk(comm, peer, wanted, link);
    int status = (*link)->serves ? FERRY_OK : open_desk(comm, link);
    if (status != FERRY_OK)
        return status;
    return ferry_reply_with_buffer(reply, wanted->wants_area ? (*link)->desk.area.buffer : (*link)->book);
}
