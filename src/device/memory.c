#include "device/memory.h"

#include "base/status.h"
#include "device/registry.h"

const char *ferry_type_name(uint32_t type)
{
    static const char *const names[] = {[FERRY_TYPE_PAGEABLE] = "pageable host memory",
                                        [FERRY_TYPE_PINNED] = "pinned host memory",
                                        [FERRY_TYPE_SHARED] = "shared host memory",
                                        [FERRY_TYPE_PLAIN] = "cudaMalloc memory",
                                        [FERRY_TYPE_VMM] = "VMM memory",
                                        [FERRY_TYPE_POOLED] = "pool memory",
                                        [FERRY_TYPE_MANAGED] = "managed memory"};
    return type <= FERRY_TYPE_MANAGED ? names[type] : "unknown memory";
}

struct ferry_memory ferry_memory_of_buffer(struct ferry_buffer *buffer, int gpu)
{
    const enum ferry_reach on_host = gpu >= 0 ? FERRY_REACH_PINNED : FERRY_REACH_CPU;
    return (struct ferry_memory){.base = buffer->base,
                                 .bytes = buffer->name.bytes,
                                 .reach = ferry_type_is_on_gpu(buffer->name.type) ? FERRY_REACH_GPU : on_host,
                                 .type = (uint8_t)buffer->name.type,
                                 .way = FERRY_WAY_ADDRESS,
                                 .buffer = buffer};
}

int ferry_memory_export_buffer(const struct ferry_buffer *buffer, struct ferry_mem_handle *handle, int *fd)
{
    struct ferry_part first;
    *handle = (struct ferry_mem_handle){
        .buffer = buffer->name, .address = (uintptr_t)buffer->base, .bytes = buffer->name.bytes};
    int status = ferry_buffer_part(buffer, 0, &first);
    handle->buffer.first = first.segment;
    *fd = first.fd;
    return status;
}

int ferry_memory_pinned_through(const void *pointer)
{
    struct ferry_buffer *buffer = ferry_registry_around(pointer);
    const int gpu = buffer ? buffer->pinned_through : FERRY_NONE;
    ferry_buffer_release(buffer);
    return gpu;
}

struct ferry_memory ferry_memory_out_of_reach(const struct ferry_mem_handle *handle)
{
    return (struct ferry_memory){.base = (char *)(uintptr_t)handle->address,
                                 .bytes = handle->bytes,
                                 .reach = FERRY_REACH_OWNER,
                                 .type = (uint8_t)handle->buffer.type,
                                 .way = FERRY_WAY_STAGED,
                                 .read_only = handle->read_only};
}

static enum ferry_way way_of(const struct ferry_buffer *buffer)
{
    if (buffer->origin != FERRY_ORIGIN_IMPORTED)
        return FERRY_WAY_ADDRESS;
    switch (buffer->name.type) {
    case FERRY_TYPE_SHARED:
        return FERRY_WAY_SHARED_MEMORY;
    case FERRY_TYPE_PLAIN:
        return FERRY_WAY_LEGACY_IPC;
    case FERRY_TYPE_POOLED:
        return FERRY_WAY_POOL;
    default:
        return buffer->by_fabric ? FERRY_WAY_FABRIC : FERRY_WAY_DESCRIPTOR;
    }
}

static int import(const struct ferry_mem_handle *handle, const struct ferry_segment_source *source, int gpu,
                  struct ferry_memory *memory)
{
    if (handle->export_error[0])
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%.*s", (int)sizeof(handle->export_error),
                          handle->export_error);
    int status = ferry_buffer_import(&handle->buffer, source, gpu, &memory->buffer);
    if (status != FERRY_OK)
        return status;
    const uint64_t mapped = memory->buffer->name.bytes - memory->buffer->name.extension_bytes;
    if (handle->offset > mapped || handle->bytes > mapped - handle->offset) {
        ferry_memory_release(memory);
        return ferry_fail(FERRY_ERR_DENIED, "the memory handle is malformed: it runs past its buffer");
    }
    memory->base = memory->buffer->base + handle->offset;
    memory->way = (uint8_t)way_of(memory->buffer);
    /* No address of this process has these high bits. */
    if (memory->way == FERRY_WAY_FABRIC || memory->way == FERRY_WAY_DESCRIPTOR)
        memory->alias = (char *)(handle->address +
                                 (1 + handle->buffer.process.word[0] % (1U << 14)) * ((uint64_t)1 << 48));
    return FERRY_OK;
}

/* Here the address is mostly good as it is, and neither an IPC handle nor a pool would open. */
static int attach_in_owners_process(const struct ferry_mem_handle *handle,
                                    const struct ferry_segment_source *source, int gpu,
                                    struct ferry_memory *memory)
{
    const uint32_t type = handle->buffer.type;
    const bool same_gpu = ferry_gpu_ordinal(handle->buffer.gpu) == ferry_gpu_ordinal(gpu);
    if (type == FERRY_TYPE_SHARED || (type == FERRY_TYPE_VMM && !(same_gpu && handle->export_error[0])))
        return import(handle, source, gpu, memory);
    if (type == FERRY_TYPE_PINNED && same_gpu)
        memory->reach = FERRY_REACH_PINNED;
    if (type == FERRY_TYPE_PLAIN && same_gpu && handle->buffer.gpu != gpu)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it belongs to another CUDA context of this process");
    if (same_gpu || !ferry_type_is_on_gpu(type))
        return FERRY_OK;
    if (type == FERRY_TYPE_PLAIN)
        return ferry_gpu_enable_peer(gpu, handle->buffer.gpu);
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "it belongs to another GPU of this process");
}

int ferry_memory_attach(const struct ferry_mem_handle *handle, const struct ferry_segment_source *source,
                        int gpu, struct ferry_memory *memory)
{
    const uint32_t type = handle->buffer.type;
    *memory = ferry_memory_out_of_reach(handle);
    memory->way = FERRY_WAY_ADDRESS;
    memory->reach = ferry_type_is_on_gpu(type)              ? FERRY_REACH_GPU
                    : type == FERRY_TYPE_SHARED && gpu >= 0 ? FERRY_REACH_PINNED
                                                            : FERRY_REACH_CPU;
    if (handle->bytes == 0)
        return FERRY_OK;
    if (memory->reach == FERRY_REACH_GPU && gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the transport does not reach GPU memory");
    return ferry_token_equal(handle->buffer.process, ferry_process_token())
               ? attach_in_owners_process(handle, source, gpu, memory)
               : import(handle, source, gpu, memory);
}

void ferry_memory_suspend(struct ferry_memory *memory)
{
    struct ferry_buffer *buffer = memory->buffer;
    if (!buffer || buffer->origin != FERRY_ORIGIN_IMPORTED || buffer->name.type != FERRY_TYPE_VMM)
        return;
    if (!memory->is_suspended)
        ferry_buffer_count_suspended(buffer, 1);
    memory->is_suspended = true;
    ferry_buffer_unmap_if_suspended(buffer);
}

void ferry_memory_release(struct ferry_memory *memory)
{
    if (memory->is_suspended)
        ferry_buffer_count_suspended(memory->buffer, -1);
    ferry_buffer_release(memory->buffer);
    *memory = (struct ferry_memory){.base = NULL};
}
