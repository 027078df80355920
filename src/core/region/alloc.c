/* The allocator. */
#include "base/settings.h"
#include "core/region/region.h"
#include "device/registry.h"

/* Where the memory is made, and what zeroes it. */
struct locality {
    int gpu, numa_node;
    struct ferry_stream *stream;
    uint64_t deadline;
};

static enum ferry_memory_kind resolve(enum ferry_memory_kind kind, int gpu)
{
    if (kind != FERRY_MEMORY_AUTO)
        return kind;
    return gpu >= 0 ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST;
}

static int allocate(struct locality locality, enum ferry_memory_kind kind, size_t bytes,
                    size_t extension_bytes, void **pointer)
{
    if (bytes == 0 || bytes > FERRY_MAX_BYTES)
        return ferry_fail(FERRY_ERR_ARGUMENT, "bytes is %zu; allowed: 1 to 64 TiB", bytes);
    if (kind != FERRY_MEMORY_HOST && kind != FERRY_MEMORY_GPU)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "kind is %d; allowed: FERRY_MEMORY_AUTO, FERRY_MEMORY_HOST, FERRY_MEMORY_GPU",
                          (int)kind);
    if (kind == FERRY_MEMORY_GPU && locality.gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "kind is FERRY_MEMORY_GPU, but this rank has no GPU");

    struct ferry_buffer *buffer = NULL;
    int status =
        kind == FERRY_MEMORY_GPU
            ? ferry_buffer_create_extensible(bytes, extension_bytes, locality.gpu, &buffer)
            : ferry_buffer_create_host(bytes + extension_bytes, locality.gpu, locality.numa_node, &buffer);
    if (status == FERRY_OK && kind == FERRY_MEMORY_GPU)
        status = ferry_stream_fill(locality.gpu, locality.stream, buffer->base, NULL,
                                   buffer->name.bytes - extension_bytes, locality.deadline);
    if (status != FERRY_OK) {
        ferry_buffer_release(buffer);
        return status;
    }
    *pointer = buffer->base;
    ferry_registry_give_to_user(buffer);
    return FERRY_OK;
}

int ferry_alloc_extensible(ferry_comm *comm, enum ferry_memory_kind kind, size_t bytes,
                           size_t extension_bytes, void **pointer)
{
    const int status = pointer ? ferry_comm_check(comm) : ferry_fail_null("pointer");
    if (status != FERRY_OK)
        return status;
    *pointer = NULL;
    return allocate(
        (struct locality){comm->gpu, comm->backoff_config.numa_node, comm->stream, ferry_comm_deadline(comm)},
        resolve(kind, comm->gpu), bytes, extension_bytes, pointer);
}

int ferry_alloc(ferry_comm *comm, enum ferry_memory_kind kind, size_t bytes, void **pointer)
{
    return ferry_alloc_extensible(comm, kind, bytes, 0, pointer);
}

int ferry_alloc_on(int gpu, enum ferry_memory_kind kind, size_t bytes, void **pointer)
{
    ferry_options options;
    if (!pointer)
        return ferry_fail_null("pointer");
    *pointer = NULL;
    kind = resolve(kind, gpu);
    int status = ferry_options_resolve(NULL, &options);
    if (status == FERRY_OK)
        status = ferry_thread_may_block();
    if (status == FERRY_OK && gpu != FERRY_NONE)
        status = ferry_gpu_check_ordinal(gpu);
    if (status == FERRY_OK && gpu != FERRY_NONE)
        status = ferry_gpu_find_context(gpu, &gpu);
    /* So a communicator that the thread makes next is on this GPU too. */
    if (status == FERRY_OK && gpu != FERRY_NONE)
        status = ferry_gpu_open(gpu);
    struct locality locality = {gpu, FERRY_NONE, NULL, ferry_deadline(ferry_options_timeout_ns(&options))};
    if (status == FERRY_OK && gpu != FERRY_NONE && kind == FERRY_MEMORY_GPU)
        status = ferry_stream_create(gpu, &locality.stream);
    if (status == FERRY_OK)
        status = allocate(locality, kind, bytes, 0, pointer);
    if (locality.stream)
        ferry_stream_destroy(gpu, locality.stream);
    return status;
}

int ferry_free(void *pointer)
{
    struct ferry_buffer *buffer = pointer ? ferry_registry_take_from_user(pointer) : NULL;
    if (pointer && !buffer)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%p is not from ferry_alloc(), or was freed before", pointer);
    ferry_buffer_release(buffer);
    return FERRY_OK;
}
