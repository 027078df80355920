/* The service thread makes a target when a peer asks for one, and its area when data first needs it. */
#include <stdlib.h>

#include "core/staging/staging.h"

/* On a GPU, with the largest FERRY_STAGING_SIZE. */
enum { MOST_AREA_BYTES = 1 << 30 };

struct target_record {
    struct ferry_staging_target target; /* first: the proxy's list holds it */
    uint32_t senders_connection;
    bool on_gpu;
    struct ferry_buffer *cmd_ring;
};

static void free_record(ferry_comm *comm, struct target_record *record)
{
    const struct ferry_buffer *buffers[] = {record->cmd_ring, record->target.area.buffer};
    for (int i = 0; i < 2; i++)
        if (buffers[i])
            ferry_keys_forget_buffer(comm, buffers[i]);
    ferry_loopback_destroy(&record->target.loopback);
    ferry_memory_release(&record->target.area);
    ferry_buffer_release(record->cmd_ring);
    free(record);
}

static struct ferry_staging_target *unlist(ferry_comm *comm, int peer)
{
    ferry_proxy_lock(comm->proxy);
    struct ferry_staging_target **link = &comm->proxy->targets;
    while (*link && peer != FERRY_NONE && (*link)->peer != peer)
        link = &(*link)->next;
    struct ferry_staging_target *target = *link;
    if (target)
        *link = target->next;
    ferry_proxy_unlock(comm->proxy);
    return target;
}

void ferry_targets_free(ferry_comm *comm, int peer)
{
    for (struct ferry_staging_target *target; (target = unlist(comm, peer));)
        free_record(comm, (struct target_record *)target);
}

static struct target_record *find(ferry_comm *comm, int peer, const struct ferry_staging_request *request)
{
    ferry_proxy_lock(comm->proxy);
    struct target_record *record = (struct target_record *)comm->proxy->targets;
    while (record &&
           (record->target.peer != peer || record->senders_connection != request->senders_connection ||
            record->on_gpu != request->on_gpu))
        record = (struct target_record *)record->target.next;
    ferry_proxy_unlock(comm->proxy);
    return record;
}

static int create(ferry_comm *comm, int peer, const struct ferry_staging_request *request,
                  struct target_record **record)
{
    struct target_record *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("staging");
    made->target.peer = peer;
    made->senders_connection = request->senders_connection;
    made->on_gpu = request->on_gpu;
    int status = ferry_staging_create_loopback(comm, 0, &made->target.loopback);
    if (status == FERRY_OK)
        status = ferry_buffer_create_host(sizeof(struct ferry_cmd_ring), FERRY_NONE,
                                          comm->backoff_config.numa_node, &made->cmd_ring);
    if (status != FERRY_OK) {
        free_record(comm, made);
        return status;
    }
    made->target.cmd_ring = (struct ferry_cmd_ring *)made->cmd_ring->base;
    ferry_proxy_lock(comm->proxy);
    made->target.closed = atomic_load(&comm->proxy->aborted);
    made->target.next = comm->proxy->targets;
    comm->proxy->targets = &made->target;
    ferry_proxy_unlock(comm->proxy);
    *record = made;
    return FERRY_OK;
}

static int add_area(ferry_comm *comm, struct target_record *record, size_t bytes)
{
    struct ferry_buffer *area = NULL;
    if (record->on_gpu && comm->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it has no GPU");
    int status = record->on_gpu
                     ? ferry_buffer_create_gpu(bytes, comm->gpu, &area)
                     : ferry_buffer_create_host(bytes, comm->gpu, comm->backoff_config.numa_node, &area);
    if (status != FERRY_OK)
        return status;
    if (record->on_gpu)
        ferry_buffer_assign(area, comm, FERRY_DISCARD_CONTENTS);
    ferry_proxy_lock(comm->proxy);
    record->target.area = ferry_memory_of_buffer(area, comm->gpu);
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

int ferry_serve_staging(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    const struct ferry_staging_request *wanted = request;
    if (wanted->on_gpu > 1 || wanted->bytes == 0 || wanted->bytes > MOST_AREA_BYTES)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    struct target_record *record = find(comm, peer, wanted);
    int status = record ? FERRY_OK : create(comm, peer, wanted, &record);
    if (record && wanted->wants_area && !record->target.area.base)
        status = add_area(comm, record, wanted->bytes);
    if (!record || status != FERRY_OK)
        return ferry_fail(status, "rank %d cannot make a staging area: %s", comm->rank, ferry_last_error());
    reply->bytes = sizeof(reply->mem_handle);
    return ferry_memory_export_buffer(wanted->wants_area ? record->target.area.buffer : record->cmd_ring,
                                      &reply->mem_handle, &reply->fd);
}
