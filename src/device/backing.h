/*
 * The physical memory behind a VMM buffer, which can come and go while the buffer keeps its addresses. An
 * extension gets its memory late, and a suspend takes the memory of the buffers that a communicator owns.
 */
#ifndef FERRY_DEVICE_BACKING_H
#define FERRY_DEVICE_BACKING_H

#include "device/buffer.h"

/* ---- One buffer ---- */

/*
 * Maps those of the first `count` parts that are not mapped. Ferry's own get new memory, and a peer's come
 * from `source`. If `first` is not NULL, it and the source's descriptor stand for the first part.
 */
int ferry_buffer_map(struct ferry_buffer *buffer, size_t count, const struct ferry_segment_source *source,
                     const struct ferry_segment *first);

/* For a peer: the extension of one of Ferry's buffers, with a new descriptor. It is made, but not mapped. */
int ferry_buffer_export_extension(struct ferry_buffer *buffer, struct ferry_part *part);

/* Unmaps all parts, and lets go of their memory. */
void ferry_buffer_unback(struct ferry_buffer *buffer);

/* A peer's buffer is unmapped only if all its references are suspended, in every communicator. */
void ferry_buffer_count_suspended(struct ferry_buffer *buffer, int change);
void ferry_buffer_unmap_if_suspended(struct ferry_buffer *buffer);

/* ---- The buffers of one owner, which is a communicator ---- */

enum ferry_contents { FERRY_DISCARD_CONTENTS, FERRY_KEEP_CONTENTS };

/* For GPU memory of Ferry's that nothing but the owner uses. An extension's contents are never kept. */
void ferry_buffer_assign(struct ferry_buffer *buffer, const void *owner, enum ferry_contents contents);

/* The same for an allocation, whose contents are kept. It ignores host memory and NULL. */
void ferry_buffer_assign_around(const void *pointer, const void *owner);

/* For the owner's end. */
void ferry_buffers_disown(const void *owner);

/* Of GPU memory that they have now. */
uint64_t ferry_buffers_bytes(const void *owner);

/* Copies the contents to the host. The copies stay until ferry_buffers_free_copies(). */
int ferry_buffers_save(const void *owner, struct ferry_stream *stream, uint64_t deadline);
void ferry_buffers_free_copies(const void *owner);

void ferry_buffers_unback(const void *owner);

/* Gives them new memory, without their extensions, and their contents. */
int ferry_buffers_restore(const void *owner, struct ferry_stream *stream, uint64_t deadline);

/* Zeroes those of their extensions that are mapped. */
int ferry_buffers_zero_extensions(const void *owner, struct ferry_stream *stream, uint64_t deadline);

#endif
