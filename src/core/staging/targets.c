/* The clerk makes a desk when a peer asks for one, and its area when the peer first has data for it. */
#include <stdlib.h>

#include "core/staging/staging.h"
#include "proxy/staging/target.h"

/* On a GPU, with the largest FERRY_STAGING_SIZE. */
enum { MOST_AREA_BYTES = 1 << 30 };

struct desk_record {
    struct ferry_desk desk; /* first: the proxy's list holds it */
    uint32_t senders_connection;
    bool on_gpu;
    struct ferry_buffer *book;
};

static void free_record(ferry_comm *comm, struct desk_record *record)
{
    const struct ferry_buffer *buffers[] = {record->book, record->desk.area.buffer};
    for (int i = 0; i < 2; i++)
        if (buffers[i])
            ferry_keys_forget_buffer(comm, buffers[i]);
    ferry_mover_destroy(&record->desk.mover);
    ferry_memory_release(&record->desk.area);
    ferry_buffer_release(record->book);
    free(record);
}

static struct ferry_desk *unlist(ferry_comm *comm, int peer)
{
    ferry_proxy_lock(comm->proxy);
    struct ferry_desk **link = &comm->proxy->desks;
    while (*link && peer != FERRY_NONE && (*link)->peer != peer)
        link = &(*link)->next;
    struct ferry_desk *desk = *link;
    if (desk)
        *link = desk->next;
    ferry_proxy_unlock(comm->proxy);
    return desk;
}

void ferry_desks_free(ferry_comm *comm, int peer)
{
    for (struct ferry_desk *desk; (desk = unlist(comm, peer));)
        free_record(comm, (struct desk_record *)desk);
}

bool ferry_desks_have(ferry_comm *comm, int peer, const struct ferry_buffer *buffer)
{
    ferry_proxy_lock(comm->proxy);
    const struct ferry_desk *desk = comm->proxy->desks;
    while (desk && (desk->peer != peer ||
                    (desk->area.buffer != buffer && ((const struct desk_record *)desk)->book != buffer)))
        desk = desk->next;
    ferry_proxy_unlock(comm->proxy);
    return desk != NULL;
}

static struct desk_record *find(ferry_comm *comm, int peer, const struct ferry_desk_request *request)
{
    ferry_proxy_lock(comm->proxy);
    struct desk_record *record = (struct desk_record *)comm->proxy->desks;
    while (record &&
           (record->desk.peer != peer || record->senders_connection != request->senders_connection ||
            record->on_gpu != request->on_gpu))
        record = (struct desk_record *)record->desk.next;
    ferry_proxy_unlock(comm->proxy);
    return record;
}

static int create(ferry_comm *comm, int peer, const struct ferry_desk_request *request,
                  struct desk_record **record)
{
    struct desk_record *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("staging");
    made->desk.peer = peer;
    made->senders_connection = request->senders_connection;
    made->on_gpu = request->on_gpu;
    int status = ferry_staging_create_mover(comm, 0, &made->desk.mover);
    if (status == FERRY_OK)
        status = ferry_buffer_create_host(sizeof(struct ferry_order_book), FERRY_NONE, comm->pace.numa_node,
                                          &made->book);
    if (status != FERRY_OK) {
        free_record(comm, made);
        return status;
    }
    made->desk.book = (struct ferry_order_book *)made->book->base;
    ferry_proxy_lock(comm->proxy);
    made->desk.closed = atomic_load(&comm->proxy->aborted);
    made->desk.next = comm->proxy->desks;
    comm->proxy->desks = &made->desk;
    ferry_proxy_unlock(comm->proxy);
    *record = made;
    return FERRY_OK;
}

static int add_area(ferry_comm *comm, struct desk_record *record, size_t bytes)
{
    struct ferry_buffer *area = NULL;
    if (record->on_gpu && comm->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it has no GPU");
    int status = record->on_gpu ? ferry_buffer_create_gpu(bytes, comm->gpu, &area)
                                : ferry_buffer_create_host(bytes, comm->gpu, comm->pace.numa_node, &area);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    record->desk.area = ferry_memory_of_buffer(area, comm->gpu);
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

int ferry_serve_desk(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    const struct ferry_desk_request *wanted = request;
    if (wanted->on_gpu > 1 || wanted->bytes == 0 || wanted->bytes > MOST_AREA_BYTES)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    struct desk_record *record = find(comm, peer, wanted);
    int status = record ? FERRY_OK : create(comm, peer, wanted, &record);
    if (record && wanted->wants_area && !record->desk.area.base)
        status = add_area(comm, record, wanted->bytes);
    if (!record || status != FERRY_OK)
        return ferry_fail(status, "rank %d cannot make a staging area: %s", comm->rank, ferry_last_error());
    reply->bytes = sizeof(reply->offer);
    return ferry_memory_offer_buffer(wanted->wants_area ? record->desk.area.buffer : record->book,
                                     &reply->offer, &reply->fd);
}
