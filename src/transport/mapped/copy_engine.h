/* Running a batch of the copy queue by the driver's copies and stores, which need no SM between two devices.
 */
#ifndef FERRY_TRANSPORT_MAPPED_COPY_ENGINE_H
#define FERRY_TRANSPORT_MAPPED_COPY_ENGINE_H

#include "device/gpu.h"

/* These outlast a short lack of memory, since a call that the driver refuses breaks the whole queue. */
int ferry_copy_engine_copy(struct ferry_stream *stream, void *to, const void *from, size_t bytes);
int ferry_copy_engine_store(struct ferry_stream *stream, const struct ferry_store *stores, unsigned count);

/*
 * The batch has only copies, values and signals. The stream reads the values from it later. The entries that
 * lie wholly in the first `done` pieces are left out.
 */
int ferry_copy_engine_submit(struct ferry_stream *stream, const struct ferry_batch *batch, uint32_t done);

#endif
