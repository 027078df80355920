/*
 * A port channel's calls, made by the host and ordered on a CUDA stream. Each does what its namesake in
 * <ferry/device.h> does, once the stream's earlier work is done, and can be captured in a graph. Each is a
 * kernel of one thread, so the channel's poster, or for a wait its waiter, is FERRY_SIDE_KERNEL.
 *
 * They return once the call is queued. If one then fails, such as a wait at its deadline, the stream goes on.
 * The channel's later calls on streams are then skipped. If kernels post on it, the channel fails too, which
 * ends the peer's waits. Let the streams finish, and launch no more graphs, before a close or the release of
 * a region that they name.
 */
#ifndef FERRY_STREAM_H
#define FERRY_STREAM_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or a CUstream, of the rank's GPU. NULL is always the legacy default stream. */
typedef struct CUstream_st *ferry_cuda_stream;

/* FERRY_OK if none of the calls that have run has failed, even if the peer has closed since. */
int ferry_status_on_streams(ferry_channel *channel);

int ferry_put_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);
int ferry_put_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                               uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);
int ferry_get_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);

int ferry_put_inline_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                               uint64_t bytes, ferry_cuda_stream stream);
int ferry_put_inline_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset,
                                      uint64_t value, uint64_t bytes, ferry_cuda_stream stream);

int ferry_put_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream);
int ferry_get_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream);

int ferry_put_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream);
int ferry_get_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream);

int ferry_add_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                        ferry_cuda_stream stream);
int ferry_signal_word_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                                ferry_cuda_stream stream);
int ferry_signal_on_stream(ferry_channel *channel, ferry_cuda_stream stream);

/* These hold up the stream's later work. */
int ferry_flush_on_stream(ferry_channel *channel, ferry_cuda_stream stream);
int ferry_wait_on_stream(ferry_channel *channel, uint64_t count, ferry_cuda_stream stream);
int ferry_wait_until_on_stream(ferry_channel *channel, uint64_t total, ferry_cuda_stream stream);
int ferry_word_wait_on_stream(ferry_channel *channel, const uint64_t *word, uint64_t goal,
                              ferry_cuda_stream stream);

#ifdef __cplusplus
}
#endif

#endif
