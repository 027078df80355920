/*
 * A port channel's calls, made by the host and ordered on a CUDA stream. Each does what its namesake in
 * <ferry/device.h> does, once the stream's earlier work is done, and each can be captured in a graph. A call
 * runs as a kernel of one thread, so the channel's poster, or for a wait its waiter, must be
 * FERRY_SIDE_KERNEL.
 *
 * A call returns once it is queued. If it fails when it runs, as a wait does at its deadline, the stream goes
 * on and ferry_status_on_streams() has the status. The channel's later calls on streams are then skipped. If
 * kernels post on the channel, the channel fails too, which ends the peer's waits.
 *
 * Before you close the channel, or release a region that the calls name, let the streams finish and launch no
 * more graphs that hold the calls.
 */

/*
 * Stream errors:
 *   the communicator errors;
 *   FERRY_ERR_PORT for a memory channel, or if the channel's side for the call is not FERRY_SIDE_KERNEL;
 *   FERRY_ERR_ARGUMENT if the stream belongs to another CUDA context than the communicator;
 *   the resource errors, if the kernel cannot be launched;
 *   the wait errors, if an earlier call on a stream has failed with one.
 */
#ifndef FERRY_STREAM_H
#define FERRY_STREAM_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A `cudaStream_t` or a `CUstream` on the rank's GPU. NULL always means the legacy default stream. */
typedef struct CUstream_st *ferry_cuda_stream;

/*
 * Returns FERRY_OK if none of the channel's calls that have run on streams has failed, even if the peer has
 * closed its end since. Otherwise it returns the first failure.
 * Errors: FERRY_ERR_ARGUMENT if `channel` is NULL; the post errors or the wait errors, from the call that
 * failed.
 */
int ferry_status_on_streams(ferry_channel *channel);

/*
 * Queues a ferry_put() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);

/*
 * Queues a ferry_put_signal() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                               uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);

/*
 * Queues a ferry_get() on the stream. Later work can read the data after a ferry_flush_on_stream().
 * Errors: the stream errors.
 */
int ferry_get_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                        uint64_t from_offset, uint64_t bytes, ferry_cuda_stream stream);

/*
 * Queues a ferry_put_inline() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_inline_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                               uint64_t bytes, ferry_cuda_stream stream);

/*
 * Queues a ferry_put_inline_signal() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_inline_signal_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset,
                                      uint64_t value, uint64_t bytes, ferry_cuda_stream stream);

/*
 * Queues a ferry_put_strided() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream);

/*
 * Queues a ferry_get_strided() on the stream.
 * Errors: the stream errors.
 */
int ferry_get_strided_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                                uint64_t from_offset, uint64_t bytes, ferry_strides strides,
                                ferry_cuda_stream stream);

/*
 * Queues a ferry_put_list() on the stream.
 * Errors: the stream errors.
 */
int ferry_put_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream);

/*
 * Queues a ferry_get_list() on the stream.
 * Errors: the stream errors.
 */
int ferry_get_list_on_stream(ferry_channel *channel, ferry_ref to, ferry_ref from, ferry_ref list,
                             uint64_t list_offset, uint64_t count, ferry_cuda_stream stream);

/*
 * Queues a ferry_add() on the stream.
 * Errors: the stream errors.
 */
int ferry_add_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                        ferry_cuda_stream stream);

/*
 * Queues a ferry_signal_word() on the stream.
 * Errors: the stream errors.
 */
int ferry_signal_word_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                                ferry_cuda_stream stream);

/*
 * Queues a ferry_signal_set() on the stream.
 * Errors: the stream errors.
 */
int ferry_signal_set_on_stream(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                               ferry_cuda_stream stream);

/*
 * Queues a ferry_signal() on the stream.
 * Errors: the stream errors.
 */
int ferry_signal_on_stream(ferry_channel *channel, ferry_cuda_stream stream);

/*
 * Queues a ferry_flush(), which holds up the stream's later work.
 * Errors: the stream errors.
 */
int ferry_flush_on_stream(ferry_channel *channel, ferry_cuda_stream stream);

/*
 * Queues a ferry_wait(), which holds up the stream's later work.
 * Errors: the stream errors; FERRY_ERR_ARGUMENT if `count` exceeds FERRY_MAX_WAIT.
 */
int ferry_wait_on_stream(ferry_channel *channel, uint64_t count, ferry_cuda_stream stream);

/*
 * Queues a ferry_wait_until(), which holds up the stream's later work.
 * Errors: the stream errors.
 */
int ferry_wait_until_on_stream(ferry_channel *channel, uint64_t total, ferry_cuda_stream stream);

/*
 * Queues a ferry_word_wait(), which holds up the stream's later work.
 * Errors: the stream errors; FERRY_ERR_ARGUMENT if `word` is NULL, is not aligned to 8 bytes, or is pageable
 * or freed memory.
 */
int ferry_word_wait_on_stream(ferry_channel *channel, const uint64_t *word, uint64_t goal,
                              ferry_cuda_stream stream);

#ifdef __cplusplus
}
#endif

#endif
