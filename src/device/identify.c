/* Finding out what the caller's pointer is, and exporting it in the way that suits it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/address_space.h"
#include "base/status.h"
#include "device/memory.h"
#include "device/registry.h"

/* The proxy would crash on a hole, on a GPU's range, or on writing to what is read-only. */
static int check_host_range(struct ferry_mem_handle *mem_handle)
{
    bool read_only = false;
    int status = ferry_address_space_check(mem_handle->address, mem_handle->bytes, &read_only);
    mem_handle->read_only = read_only;
    if (status != FERRY_ERR_ARGUMENT)
        return status;
    return ferry_fail(
        status,
        "the %zu bytes at %p are neither mapped host memory nor on this rank's GPU; have they been freed?",
        (size_t)mem_handle->bytes, (void *)(uintptr_t)mem_handle->address);
}

/* ---- GPU memory ---- */

static uint64_t left_in(const struct ferry_allocation *allocation, const struct ferry_mem_handle *mem_handle)
{
    return (uintptr_t)allocation->base + allocation->bytes - mem_handle->address;
}

static int check_fits(const struct ferry_mem_handle *mem_handle, uint64_t left)
{
    if (mem_handle->bytes <= left)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_ARGUMENT, "the %zu bytes at %p run past their allocation, which has %zu left",
                      (size_t)mem_handle->bytes, (void *)(uintptr_t)mem_handle->address, (size_t)left);
}

static int check_gpu(const struct ferry_mem_handle *mem_handle, int owner, int gpu)
{
    if (ferry_gpu_ordinal(owner) == ferry_gpu_ordinal(gpu))
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_ARGUMENT, "%p is on GPU %d, which is not this rank's (FERRY_GPU)",
                      (void *)(uintptr_t)mem_handle->address, ferry_gpu_ordinal(owner));
}

/* Memory that cannot be exported is still good for staging. */
static void note_export(struct ferry_mem_handle *mem_handle, int status)
{
    if (status != FERRY_OK)
        snprintf(mem_handle->obstacle, sizeof(mem_handle->obstacle), "%.*s",
                 (int)sizeof(mem_handle->obstacle) - 1, ferry_last_error());
}

/* Adds to `segments` all that the range goes on through. */
static int walk_segments(struct ferry_mem_handle *mem_handle, int gpu, struct ferry_allocation **segments,
                         size_t *count)
{
    for (size_t room = 1; left_in(&(*segments)[*count - 1], mem_handle) < mem_handle->bytes; ++*count) {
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
            return check_fits(mem_handle, left_in(&last, mem_handle));
        mem_handle->read_only |= next->read_only;
    }
    return FERRY_OK;
}

static int export_segments(const struct ferry_allocation *first, struct ferry_memory *memory,
                           struct ferry_mem_handle *mem_handle)
{
    struct ferry_allocation *segments = malloc(sizeof(*segments));
    size_t count = 1;
    if (!segments)
        return ferry_fail_memory("a region");
    segments[0] = *first;
    int status = walk_segments(mem_handle, first->gpu, &segments, &count);
    if (status == FERRY_OK)
        note_export(mem_handle, ferry_buffer_lend_segments(segments, count, &memory->buffer));
    if (memory->buffer)
        mem_handle->buffer = memory->buffer->name;
    free(segments);
    return status;
}

static void export_pooled(const struct ferry_allocation *allocation, struct ferry_memory *memory,
                          struct ferry_mem_handle *mem_handle)
{
    mem_handle->buffer.pool = (uintptr_t)allocation->pool;
    if (ferry_buffer_lend_pool(allocation, &memory->buffer) == FERRY_OK)
        note_export(mem_handle, ferry_gpu_export_pooled(allocation->gpu, allocation->base,
                                                        &mem_handle->buffer.first.handle));
    else
        note_export(mem_handle, ferry_fail(FERRY_ERR_UNSUPPORTED,
                                           "its pool does not export a descriptor (handleTypes): %s",
                                           ferry_last_error()));
}

static int export_allocation(const struct ferry_allocation *allocation, int gpu, struct ferry_memory *memory,
                             struct ferry_mem_handle *mem_handle)
{
    const enum ferry_memory_type type = allocation->type;
    mem_handle->buffer.serial = allocation->serial;
    mem_handle->buffer.bytes = allocation->bytes;
    mem_handle->offset = mem_handle->address - (uintptr_t)allocation->base;
    mem_handle->read_only = allocation->read_only;
    int status = type == FERRY_TYPE_MANAGED ? FERRY_OK : check_gpu(mem_handle, allocation->gpu, gpu);
    if (status == FERRY_OK)
        status = type == FERRY_TYPE_VMM ? export_segments(allocation, memory, mem_handle)
                                        : check_fits(mem_handle, left_in(allocation, mem_handle));
    if (status != FERRY_OK)
        return status;
    if (type == FERRY_TYPE_PLAIN)
        note_export(mem_handle,
                    ferry_gpu_export_ipc(gpu, allocation->base, &mem_handle->buffer.first.handle));
    else if (type == FERRY_TYPE_POOLED)
        export_pooled(allocation, memory, mem_handle);
    else if (type == FERRY_TYPE_MANAGED)
        note_export(mem_handle,
                    ferry_fail(FERRY_ERR_UNSUPPORTED, "CUDA has no way to share it between processes"));
    return FERRY_OK;
}

/* ---- Either ---- */

static int identify_foreign(int gpu, struct ferry_memory *memory, struct ferry_mem_handle *mem_handle)
{
    struct ferry_allocation allocation = {.type = FERRY_TYPE_PAGEABLE};
    int status = gpu >= 0 ? ferry_gpu_find_allocation(gpu, memory->base, &allocation) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    if (allocation.type == FERRY_TYPE_PINNED && left_in(&allocation, mem_handle) < mem_handle->bytes)
        return ferry_fail(
            FERRY_ERR_ARGUMENT, "of the %zu bytes at %p, only the first %zu are pinned together",
            (size_t)mem_handle->bytes, (void *)memory->base, (size_t)left_in(&allocation, mem_handle));
    mem_handle->buffer.type = allocation.type;
    if (ferry_type_is_on_gpu(allocation.type))
        return export_allocation(&allocation, gpu, memory, mem_handle);
    note_export(mem_handle,
                ferry_fail(FERRY_ERR_UNSUPPORTED,
                           "another process can map host memory only if it is from ferry_alloc()"));
    return check_host_range(mem_handle);
}

static int identify_own(int gpu, struct ferry_buffer *buffer, struct ferry_mem_handle *mem_handle)
{
    mem_handle->buffer = buffer->name;
    mem_handle->offset = mem_handle->address - (uintptr_t)buffer->base;
    int status = check_fits(mem_handle, buffer->name.bytes - mem_handle->offset);
    if (status != FERRY_OK)
        return status;
    return buffer->name.type == FERRY_TYPE_SHARED ? ferry_buffer_pin(buffer, gpu)
                                                  : check_gpu(mem_handle, buffer->gpu, gpu);
}

int ferry_memory_identify(void *pointer, size_t bytes, int gpu, struct ferry_memory *memory,
                          struct ferry_mem_handle *mem_handle)
{
    *memory = (struct ferry_memory){.base = pointer, .bytes = bytes, .way = FERRY_WAY_ADDRESS};
    *mem_handle = (struct ferry_mem_handle){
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
    int status = memory->buffer ? identify_own(gpu, memory->buffer, mem_handle)
                                : identify_foreign(gpu, memory, mem_handle);
    memory->type = (uint8_t)mem_handle->buffer.type;
    memory->read_only = mem_handle->read_only;
    memory->reach = ferry_type_is_on_gpu(memory->type)                ? FERRY_REACH_GPU
                    : memory->type != FERRY_TYPE_PAGEABLE && gpu >= 0 ? FERRY_REACH_PINNED
                                                                      : FERRY_REACH_CPU;
    if (status != FERRY_OK)
        ferry_memory_release(memory);
    return status;
}
