/* The allocator. */
#include "core/comm.h"
#include "device/registry.h"

int ferry_alloc(ferry_comm *comm, enum ferry_memory_kind kind, size_t bytes, void **pointer)
{
    int status = pointer ? ferry_comm_check(comm) : ferry_fail_null("pointer");
    if (status != FERRY_OK)
        return status;
    *pointer = NULL;
    if (bytes == 0 || bytes > FERRY_MAX_BYTES)
        return ferry_fail(FERRY_ERR_ARGUMENT, "bytes is %zu; allowed: 1 to 64 TiB", bytes);
    if (kind != FERRY_MEMORY_HOST && kind != FERRY_MEMORY_GPU)
        return ferry_fail(FERRY_ERR_ARGUMENT, "kind is %d; allowed: FERRY_MEMORY_HOST, FERRY_MEMORY_GPU",
                          (int)kind);
    if (kind == FERRY_MEMORY_GPU && comm->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "kind is FERRY_MEMORY_GPU, but this rank has no GPU");

    struct ferry_buffer *buffer = NULL;
    status = kind == FERRY_MEMORY_GPU
                 ? ferry_buffer_create_gpu(bytes, comm->gpu, &buffer)
                 : ferry_buffer_create_host(bytes, comm->gpu, comm->pace.numa_node, &buffer);
    if (status == FERRY_OK && kind == FERRY_MEMORY_GPU)
        status = ferry_stream_fill(comm->gpu, comm->stream, buffer->base, NULL, buffer->name.bytes,
                                   ferry_comm_deadline(comm));
    if (status != FERRY_OK) {
        ferry_buffer_release(buffer);
        return status;
    }
    *pointer = buffer->base;
    ferry_registry_give_to_user(buffer);
    return FERRY_OK;
}

int ferry_free(void *pointer)
{
    struct ferry_buffer *buffer = pointer ? ferry_registry_take_from_user(pointer) : NULL;
    if (pointer && !buffer)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%p is not from ferry_alloc(), or was freed before", pointer);
    ferry_buffer_release(buffer);
    return FERRY_OK;
}
