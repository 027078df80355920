#include "device/backing.h"

#include <stdlib.h>

#include "base/descriptor.h"
#include "base/status.h"
#include "device/registry.h"

/* ---- One buffer ---- */

static char *address_of(const struct ferry_buffer *buffer, size_t index)
{
    char *address = buffer->base;
    for (size_t i = 0; i < index; i++)
        address += buffer->parts[i].segment.bytes;
    return address;
}

/* The control thread exports parts, and cannot take `changing`, which is held across driver calls. */
static void replace_part(struct ferry_buffer *buffer, size_t index, struct ferry_part part)
{
    struct ferry_part *kept = &buffer->parts[index];
    ferry_registry_lock();
    int old_fd = kept->fd;
    kept->fd = part.fd;
    kept->segment.has_fabric_handle = part.segment.has_fabric_handle;
    kept->segment.handle = part.segment.handle;
    ferry_registry_unlock();
    ferry_close(&old_fd);
}

static void release_next(struct ferry_buffer *buffer)
{
    if (buffer->next_handle != 0)
        ferry_gpu_release_handle(buffer->gpu, buffer->next_handle);
    buffer->next_handle = 0;
}

/* Under `changing`, as are the next two. */
static int make_next(struct ferry_buffer *buffer)
{
    struct ferry_part part = {{.bytes = buffer->parts[buffer->mapped_parts].segment.bytes}, -1};
    struct ferry_error error = {FERRY_OK, ""};
    if (buffer->next_handle != 0)
        return FERRY_OK;
    ferry_descriptors_reserve_standard();
    const int status = ferry_gpu_create_segment(buffer->gpu, &buffer->next_handle, &part.segment, &part.fd);
    ferry_error_keep(&error, ferry_close_on_exec(status, part.fd));
    if (error.status == FERRY_OK) {
        ferry_descriptors_make_room(part.fd);
        replace_part(buffer, buffer->mapped_parts, part);
    } else {
        ferry_close(&part.fd);
        release_next(buffer);
    }
    return ferry_error_raise(&error);
}

/* After a failure to map it the memory stays, because peers may have mapped it. */
static int map_own_next(struct ferry_buffer *buffer)
{
    const size_t index = buffer->mapped_parts;
    int status = make_next(buffer);
    if (status == FERRY_OK)
        status = ferry_gpu_map_handle(buffer->gpu, address_of(buffer, index),
                                      buffer->parts[index].segment.bytes, buffer->next_handle);
    if (status == FERRY_OK)
        release_next(buffer);
    return status;
}

static int map_peers_next(const struct ferry_buffer *buffer, const struct ferry_segment *segment, int fd)
{
    const size_t index = buffer->mapped_parts;
    if (segment->bytes != buffer->parts[index].segment.bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the memory handle is malformed: a segment has changed its size");
    return ferry_gpu_map_segment(buffer->gpu, address_of(buffer, index), segment, fd);
}

static size_t count_mapped(struct ferry_buffer *buffer)
{
    pthread_mutex_lock(&buffer->changing);
    const size_t count = buffer->mapped_parts;
    pthread_mutex_unlock(&buffer->changing);
    return count;
}

/* A fetch waits for a peer, so it holds no lock. Another rank of this process may map the part meanwhile. */
int ferry_buffer_map(struct ferry_buffer *buffer, size_t count, const struct ferry_segment_source *source,
                     const struct ferry_segment *first)
{
    const bool is_own = buffer->origin == FERRY_ORIGIN_MADE;
    int status = FERRY_OK;
    for (size_t index; status == FERRY_OK && (index = count_mapped(buffer)) < count;) {
        struct ferry_part part = {.fd = -1};
        const bool is_at_hand = index == 0 && first;
        if (!is_own && !is_at_hand)
            status = source && source->fetch
                         ? source->fetch(source, index, &part)
                         : ferry_fail(FERRY_ERR_DENIED, "the memory handle is malformed: it lacks a segment");
        pthread_mutex_lock(&buffer->changing);
        if (status == FERRY_OK && buffer->mapped_parts == index) {
            status = is_own       ? map_own_next(buffer)
                     : is_at_hand ? map_peers_next(buffer, first, source->first_fd)
                                  : map_peers_next(buffer, &part.segment, part.fd);
            buffer->mapped_parts += status == FERRY_OK;
        }
        pthread_mutex_unlock(&buffer->changing);
        ferry_close(&part.fd);
    }
    return status;
}

static bool has_memory(const struct ferry_part *part)
{
    return part->fd >= 0 || part->segment.has_fabric_handle;
}

/* If the extension exists this takes no `changing`, whose holder may be waiting for the driver. */
int ferry_buffer_export_extension(struct ferry_buffer *buffer, struct ferry_part *part)
{
    const size_t index = buffer->name.segments;
    if (buffer->origin != FERRY_ORIGIN_MADE || buffer->name.extension_bytes == 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the memory has no extension");
    int status = ferry_buffer_part(buffer, index, part);
    if (status != FERRY_OK || has_memory(part))
        return status;
    pthread_mutex_lock(&buffer->changing);
    if (buffer->mapped_parts < index)
        status = ferry_fail(FERRY_ERR_CLOSED, "the communicator is suspended");
    else if (buffer->mapped_parts == index)
        status = make_next(buffer);
    pthread_mutex_unlock(&buffer->changing);
    return status == FERRY_OK ? ferry_buffer_part(buffer, index, part) : status;
}

static void unback(struct ferry_buffer *buffer)
{
    char *address = buffer->base;
    for (size_t i = 0; i < buffer->mapped_parts; address += buffer->parts[i++].segment.bytes)
        ferry_gpu_unmap_segment(buffer->gpu, address, buffer->parts[i].segment.bytes);
    buffer->mapped_parts = 0;
    release_next(buffer);
    for (size_t i = 0; i < buffer->part_count && buffer->origin == FERRY_ORIGIN_MADE; i++)
        replace_part(buffer, i, (struct ferry_part){.fd = -1});
}

void ferry_buffer_unback(struct ferry_buffer *buffer)
{
    pthread_mutex_lock(&buffer->changing);
    unback(buffer);
    pthread_mutex_unlock(&buffer->changing);
}

void ferry_buffer_count_suspended(struct ferry_buffer *buffer, int change)
{
    pthread_mutex_lock(&buffer->changing);
    buffer->suspended_references += (size_t)change;
    pthread_mutex_unlock(&buffer->changing);
}

/* Whoever takes a reference after this has counted them then finds the buffer unmapped, and maps it. */
void ferry_buffer_unmap_if_suspended(struct ferry_buffer *buffer)
{
    pthread_mutex_lock(&buffer->changing);
    ferry_registry_lock();
    const bool is_unused = buffer->references == buffer->suspended_references;
    ferry_registry_unlock();
    if (is_unused)
        unback(buffer);
    pthread_mutex_unlock(&buffer->changing);
}

/* ---- The buffers of one owner ---- */

void ferry_buffer_assign(struct ferry_buffer *buffer, const void *owner, enum ferry_contents contents)
{
    buffer->keeps_contents = contents == FERRY_KEEP_CONTENTS;
    ferry_registry_set_owner(buffer, owner);
}

void ferry_buffer_assign_around(const void *pointer, const void *owner)
{
    struct ferry_buffer *buffer = ferry_registry_around(pointer);
    if (buffer && buffer->name.type == FERRY_TYPE_VMM)
        ferry_buffer_assign(buffer, owner, FERRY_KEEP_CONTENTS);
    ferry_buffer_release(buffer);
}

/* Trades the reference to one of the owner's buffers, or NULL, for one to the next. */
static struct ferry_buffer *next_of(const void *owner, struct ferry_buffer *buffer)
{
    struct ferry_buffer *next = ferry_registry_next_owned(owner, buffer ? buffer->name.serial : 0);
    ferry_buffer_release(buffer);
    return next;
}

void ferry_buffers_disown(const void *owner)
{
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));)
        ferry_registry_set_owner(buffer, NULL);
}

uint64_t ferry_buffers_bytes(const void *owner)
{
    uint64_t bytes = 0;
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));) {
        ferry_registry_lock();
        for (size_t i = 0; i < buffer->part_count; i++)
            bytes += has_memory(&buffer->parts[i]) ? buffer->parts[i].segment.bytes : 0;
        ferry_registry_unlock();
    }
    return bytes;
}

static uint64_t kept_bytes(const struct ferry_buffer *buffer)
{
    return buffer->name.bytes - buffer->name.extension_bytes;
}

static int save(struct ferry_buffer *buffer, struct ferry_stream *stream, uint64_t deadline)
{
    if (!buffer->keeps_contents)
        return FERRY_OK;
    buffer->host_copy = malloc(kept_bytes(buffer));
    if (!buffer->host_copy)
        return ferry_fail_memory("a copy of the communicator's GPU memory");
    return ferry_stream_fill(buffer->gpu, stream, buffer->host_copy, buffer->base, kept_bytes(buffer),
                             deadline);
}

int ferry_buffers_save(const void *owner, struct ferry_stream *stream, uint64_t deadline)
{
    int status = FERRY_OK;
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));)
        status = status == FERRY_OK ? save(buffer, stream, deadline) : status;
    return status;
}

void ferry_buffers_free_copies(const void *owner)
{
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));) {
        free(buffer->host_copy);
        buffer->host_copy = NULL;
    }
}

void ferry_buffers_unback(const void *owner)
{
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));)
        ferry_buffer_unback(buffer);
}

static int restore(struct ferry_buffer *buffer, struct ferry_stream *stream, uint64_t deadline)
{
    const int status = ferry_buffer_map(buffer, buffer->name.segments, NULL, NULL);
    if (status != FERRY_OK || !buffer->host_copy)
        return status;
    return ferry_stream_fill(buffer->gpu, stream, buffer->base, buffer->host_copy, kept_bytes(buffer),
                             deadline);
}

int ferry_buffers_restore(const void *owner, struct ferry_stream *stream, uint64_t deadline)
{
    int status = FERRY_OK;
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));)
        status = status == FERRY_OK ? restore(buffer, stream, deadline) : status;
    return status;
}

int ferry_buffers_zero_extensions(const void *owner, struct ferry_stream *stream, uint64_t deadline)
{
    int status = FERRY_OK;
    for (struct ferry_buffer *buffer = NULL; (buffer = next_of(owner, buffer));)
        if (status == FERRY_OK && count_mapped(buffer) > buffer->name.segments)
            status = ferry_stream_fill(buffer->gpu, stream, (char *)buffer->base + kept_bytes(buffer), NULL,
                                       buffer->name.extension_bytes, deadline);
    return status;
}
