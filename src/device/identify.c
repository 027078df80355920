/* Finding out what the caller's pointer is, and exporting it in the way that suits it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/address_space.h"
#include "base/status.h"
#include "device/memory.h"
#include "device/registry.h"

/* The proxy would crash on a hole, on a GPU's range, or on writing to what is read-only. */
static int check_host_range(struct ferry_mem_handle *handle)
{
    bool read_only = false;
    int status = ferry_address_space_check(handle->address, handle->bytes, &read_only);
    handle->read_only = read_only;
    if (status != FERRY_ERR_ARGUMENT)
        return status;
    return ferry_fail(
        status,
        "the %zu bytes at %p are neither mapped host memory nor on this rank's GPU; have they been freed?",
        (size_t)handle->bytes, (void *)(uintptr_t)handle->address);
}

/* ---- GPU memory ---- */

static uint64_t left_in(const struct ferry_allocation *allocation, const struct ferry_mem_handle *handle)
{
    return (uintptr_t)allocation->base + allocation->bytes - handle->address;
}

static int check_fits(const struct ferry_mem_handle *handle, uint64_t left)
{
    if (handle->bytes <= left)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_ARGUMENT, "the %zu bytes at %p run past their allocation, which has %zu left",
                      (size_t)handle->bytes, (void *)(uintptr_t)handle->address, (size_t)left);
}

static int check_gpu(const struct ferry_mem_handle *handle, int owner, int gpu)
{
    if (ferry_gpu_ordinal(owner) == ferry_gpu_ordinal(gpu))
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_ARGUMENT, "%p is on GPU %d, which is not this rank's (FERRY_GPU)",
                      (void *)(uintptr_t)handle->address, ferry_gpu_ordinal(owner));
}

/* Memory that cannot be exported is still good for staging. */
static void keep_export_error(struct ferry_mem_handle *handle, int status)
{
    if (status != FERRY_OK)
        snprintf(handle->export_error, sizeof(handle->export_error), "%.*s",
                 (int)sizeof(handle->export_error) - 1, ferry_last_error());
}

/* Adds to `segments` all that the range goes on through. */
static int walk_segments(struct ferry_mem_handle *handle, int gpu, struct ferry_allocation **segments,
                         size_t *count)
{
    for (size_t room = 1; left_in(&(*segments)[*count - 1], handle) < handle->bytes; ++*count) {
        const struct ferry_allocation last = (*segments)[*count - 1];
        if (*count == room) {
            struct ferry_allocation *grown = realloc(*segments, (room *= 2) * sizeof(last));
            if (!grown)
                return ferry_fail_memory("a region");
            *segments = grown;
        }
        struct ferry_allocation *next = &(*segments)[*count];
        int status = ferry_gpu_find_allocation(gpu, last.base + last.bytes, next);
        if (status != FERRY_OK)
            return status;
        if (next->type != FERRY_TYPE_VMM || next->gpu != gpu || ferry_registry_holds(next->base))
            return check_fits(handle, left_in(&last, handle));
        handle->read_only |= next->read_only;
    }
    return FERRY_OK;
}

static int export_segments(const struct ferry_allocation *first, struct ferry_memory *memory,
                           struct ferry_mem_handle *handle)
{
    struct ferry_allocation *segments = malloc(sizeof(*segments));
    size_t count = 1;
    if (!segments)
        return ferry_fail_memory("a region");
    segments[0] = *first;
    int status = walk_segments(handle, first->gpu, &segments, &count);
    if (status == FERRY_OK)
        keep_export_error(handle, ferry_buffer_export_segments(segments, count, &memory->buffer));
    if (memory->buffer)
        handle->buffer = memory->buffer->name;
    free(segments);
    return status;
}

static void export_pooled(const struct ferry_allocation *allocation, struct ferry_memory *memory,
                          struct ferry_mem_handle *handle)
{
    handle->buffer.pool = (uintptr_t)allocation->pool;
    if (ferry_buffer_export_pool(allocation, &memory->buffer) == FERRY_OK)
        keep_export_error(
            handle, ferry_gpu_export_pooled(allocation->gpu, allocation->base, &handle->buffer.first.handle));
    else
        keep_export_error(handle, ferry_fail(FERRY_ERR_UNSUPPORTED,
                                             "its pool does not export a descriptor (handleTypes): %s",
                                             ferry_last_error()));
}

static int export_allocation(const struct ferry_allocation *allocation, int gpu, struct ferry_memory *memory,
                             struct ferry_mem_handle *handle)
{
    const enum ferry_memory_type type = allocation->type;
    handle->buffer.serial = allocation->serial;
    handle->buffer.bytes = allocation->bytes;
    handle->offset = handle->address - (uintptr_t)allocation->base;
    handle->read_only = allocation->read_only;
    int status = type == FERRY_TYPE_MANAGED ? FERRY_OK : check_gpu(handle, allocation->gpu, gpu);
    if (status == FERRY_OK)
        status = type == FERRY_TYPE_VMM ? export_segments(allocation, memory, handle)
                                        : check_fits(handle, left_in(allocation, handle));
    if (status != FERRY_OK)
        return status;
    if (type == FERRY_TYPE_PLAIN)
        keep_export_error(handle, ferry_gpu_export_ipc(gpu, allocation->base, &handle->buffer.first.handle));
    else if (type == FERRY_TYPE_POOLED)
        export_pooled(allocation, memory, handle);
    else if (type == FERRY_TYPE_MANAGED)
        keep_export_error(handle,
                          ferry_fail(FERRY_ERR_UNSUPPORTED, "CUDA has no way to share it between processes"));
    return FERRY_OK;
}

/* ---- Any memory ---- */

static int identify_foreign(int gpu, struct ferry_memory *memory, struct ferry_mem_handle *handle)
{
    struct ferry_allocation allocation = {.type = FERRY_TYPE_PAGEABLE};
    int status = gpu >= 0 ? ferry_gpu_find_allocation(gpu, memory->base, &allocation) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    if (allocation.type == FERRY_TYPE_PINNED && left_in(&allocation, handle) < handle->bytes)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "of the %zu bytes at %p, only the first %zu are pinned together",
                          (size_t)handle->bytes, (void *)memory->base, (size_t)left_in(&allocation, handle));
    handle->buffer.type = allocation.type;
    if (ferry_type_is_on_gpu(allocation.type))
        return export_allocation(&allocation, gpu, memory, handle);
    keep_export_error(handle,
                      ferry_fail(FERRY_ERR_UNSUPPORTED,
                                 "another process can map host memory only if it is from ferry_alloc()"));
    return check_host_range(handle);
}

static int identify_own(int gpu, struct ferry_buffer *buffer, struct ferry_mem_handle *handle)
{
    const uint64_t backed = buffer->name.bytes - buffer->name.extension_bytes;
    handle->buffer = buffer->name;
    handle->offset = handle->address - (uintptr_t)buffer->base;
    int status = check_fits(handle, handle->offset < backed ? backed - handle->offset : 0);
    if (status != FERRY_OK)
        return status;
    return buffer->name.type == FERRY_TYPE_SHARED ? ferry_buffer_pin(buffer, gpu)
                                                  : check_gpu(handle, buffer->gpu, gpu);
}

int ferry_memory_identify(void *pointer, size_t bytes, int gpu, struct ferry_memory *memory,
                          struct ferry_mem_handle *handle)
{
    *memory = (struct ferry_memory){.base = pointer, .bytes = bytes, .way = FERRY_WAY_ADDRESS};
    *handle = (struct ferry_mem_handle){
        .buffer = {.process = ferry_process_token(), .type = FERRY_TYPE_PAGEABLE, .gpu = gpu},
        .address = (uintptr_t)pointer,
        .bytes = bytes};
    if (bytes == 0)
        return FERRY_OK;
    if (!pointer)
        return ferry_fail(FERRY_ERR_ARGUMENT, "pointer is NULL, but bytes is %zu", bytes);
    if (bytes > FERRY_MAX_BYTES)
        return ferry_fail(FERRY_ERR_LIMIT, "bytes is %zu; a region holds at most 64 TiB", bytes);
    memory->buffer = ferry_registry_around(pointer);
    if (!memory->buffer && ferry_registry_holds(pointer))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "%p is in memory that ferry_free() has been given, or that is Ferry's own",
                          pointer);
    int status =
        memory->buffer ? identify_own(gpu, memory->buffer, handle) : identify_foreign(gpu, memory, handle);
    memory->type = (uint8_t)handle->buffer.type;
    memory->read_only = handle->read_only;
    memory->reach = ferry_type_is_on_gpu(memory->type)                ? FERRY_REACH_GPU
                    : memory->type != FERRY_TYPE_PAGEABLE && gpu >= 0 ? FERRY_REACH_PINNED
                                                                      : FERRY_REACH_CPU;
    if (status != FERRY_OK)
        ferry_memory_release(memory);
    return status;
}
