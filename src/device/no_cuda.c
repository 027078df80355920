/* The GPU calls of a build without CUDA. No GPU opens, so most of them are only there to be linked. */
#include "device/gpu.h"

#include "base/status.h"
#include "device/kernel.h"
#include "device/user_stream.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* Each defines a function, which the compiler checks against its prototype. The last line takes the `;`. */
#define RETURNS(type, value, name, ...) \
    type name(__VA_ARGS__)              \
    {                                   \
        return value;                   \
    }                                   \
    struct ferry_stream
#define DOES_NOTHING(name, ...) RETURNS(void, , name, __VA_ARGS__)
#define FAILS(name, ...) RETURNS(int, refuse(), name, __VA_ARGS__)

static int refuse(void)
{
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "Ferry was built without CUDA");
}

int ferry_gpu_count(int *count)
{
    if (count)
        *count = 0;
    return refuse();
}

RETURNS(int, FERRY_NONE, ferry_gpu_current, void);
RETURNS(bool, false, ferry_gpu_under_mps, int gpu);
RETURNS(bool, false, ferry_gpu_has_host_atomics, int gpu);
RETURNS(bool, false, ferry_gpu_has_peer_atomics, int gpu, const char *peers_uuid);
RETURNS(bool, false, ferry_gpu_is_lost, int gpu);
RETURNS(int, FERRY_OK, ferry_gpu_check, int gpu);
RETURNS(unsigned, 0, ferry_gpu_processors, int gpu);
RETURNS(bool, false, ferry_copy_kernel_multicasts, const struct ferry_copy_kernel *kernel);
RETURNS(struct ferry_gpu_rdma, (struct ferry_gpu_rdma){0}, ferry_gpu_rdma_abilities, int gpu);

DOES_NOTHING(ferry_stream_destroy, int gpu, struct ferry_stream *stream);
DOES_NOTHING(ferry_gpu_destroy_event, int gpu, struct CUevent_st *event);
DOES_NOTHING(ferry_gpu_free_pooled, int gpu, void *pointer);
DOES_NOTHING(ferry_gpu_free, int gpu, void *pointer);
DOES_NOTHING(ferry_gpu_close_ipc, int gpu, void *pointer);
DOES_NOTHING(ferry_gpu_unpin, int gpu, void *pages);
DOES_NOTHING(ferry_gpu_destroy_pool, int gpu, void *pool);
DOES_NOTHING(ferry_gpu_unreserve, int gpu, void *pointer, size_t bytes);
DOES_NOTHING(ferry_gpu_unmap_segment, int gpu, void *at, size_t bytes);
DOES_NOTHING(ferry_gpu_multicast_release, int gpu, uint64_t object);
DOES_NOTHING(ferry_gpu_multicast_unbind, int gpu, uint64_t object, const struct ferry_binding *binding);
DOES_NOTHING(ferry_gpu_finish_copies_in, int gpu, void *pointer);

FAILS(ferry_gpu_query_sized, int gpu, ferry_gpu_info *info, size_t size);
FAILS(ferry_gpu_open, int gpu);
FAILS(ferry_gpu_find_context, int gpu, int *context);
FAILS(ferry_gpu_check_ordinal, int gpu);
FAILS(ferry_gpu_adopt_thread, int gpu);
FAILS(ferry_stream_create, int gpu, struct ferry_stream **stream);
FAILS(ferry_stream_fill, int gpu, struct ferry_stream *stream, void *to, const void *from, size_t bytes,
      uint64_t deadline);
FAILS(ferry_stream_store, struct ferry_stream *stream, const struct ferry_store *stores, unsigned count);
FAILS(ferry_stream_copy, struct ferry_stream *stream, void *to, const void *from, size_t bytes);
FAILS(ferry_stream_copy_strided, struct ferry_stream *stream, void *to, const void *from, size_t bytes,
      ferry_strides strides);
FAILS(ferry_stream_test, struct ferry_stream *stream);
FAILS(ferry_stream_wait, int gpu, struct ferry_stream *stream, uint64_t deadline);
FAILS(ferry_copy_kernel_load, int gpu, struct ferry_stream *stream, struct ferry_copy_queue *queue,
      uint64_t deadline, const struct ferry_copy_kernel **kernel);
FAILS(ferry_copy_kernel_launch, const struct ferry_copy_kernel *kernel, struct ferry_stream *stream,
      struct ferry_copy_launch *launch);
FAILS(ferry_kernel_load, int gpu, const unsigned char *fatbin, const char *name,
      const struct ferry_kernel **kernel);
FAILS(ferry_kernel_launch, const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
      struct CUstream_st *stream, void *parameter);
FAILS(ferry_stream_identify, int gpu, struct CUstream_st *stream, struct ferry_stream_identity *identity);
FAILS(ferry_stream_follow, int gpu, struct CUstream_st *stream, struct CUstream_st *leader);
FAILS(ferry_stream_record, int gpu, struct CUstream_st *leader, struct CUevent_st **event);
FAILS(ferry_stream_await_event, int gpu, struct CUstream_st *stream, struct CUevent_st *event);
FAILS(ferry_capture_await_event, int gpu, struct CUstream_st *stream, struct CUevent_st *event);
FAILS(ferry_capture_record, int gpu, struct CUstream_st *stream, struct CUevent_st *event,
      struct ferry_record_node *captured);
FAILS(ferry_stream_await_count, int gpu, struct CUstream_st *stream, const uint64_t *count, uint64_t goal);
FAILS(ferry_gpu_wait, int gpu);
FAILS(ferry_gpu_find_residence, int gpu, const void *pointer, enum ferry_residence *residence);
FAILS(ferry_port_kernel_load, int gpu);
FAILS(ferry_port_kernel_launch, int gpu, struct CUstream_st *stream, struct ferry_port_call *call);
FAILS(ferry_gpu_find_allocation, int gpu, const void *pointer, struct ferry_allocation *allocation);
FAILS(ferry_gpu_alloc, int gpu, size_t bytes, void **pointer);
FAILS(ferry_gpu_export_ipc, int gpu, void *base, struct ferry_handle *handle);
FAILS(ferry_gpu_open_ipc, int gpu, const struct ferry_handle *handle, void **pointer);
FAILS(ferry_gpu_enable_peer, int gpu, int owner);
FAILS(ferry_gpu_pin, int gpu, void *pages, size_t bytes);
FAILS(ferry_gpu_export_pool, int gpu, void *pool, int *fd);
FAILS(ferry_gpu_import_pool, int gpu, int fd, void **pool);
FAILS(ferry_gpu_export_pooled, int gpu, void *base, struct ferry_handle *handle);
FAILS(ferry_gpu_import_pooled, int gpu, void *pool, const struct ferry_handle *handle, void **pointer);
FAILS(ferry_gpu_create_vmm, int gpu, size_t *bytes, void **pointer);
FAILS(ferry_gpu_export_segment, int gpu, void *base, struct ferry_segment *segment, int *fd);
FAILS(ferry_gpu_try_segment, int gpu, const struct ferry_segment *segment);
FAILS(ferry_gpu_reserve, int gpu, size_t bytes, void **pointer);
FAILS(ferry_gpu_map_segment, int gpu, void *at, const struct ferry_segment *segment, int fd);
FAILS(ferry_gpu_multicast_granularity, int gpu, struct ferry_multicast_shape shape, size_t *bytes);
FAILS(ferry_gpu_multicast_create, int gpu, struct ferry_multicast_shape shape, uint64_t *object,
      struct ferry_segment *segment, int *fd);
FAILS(ferry_gpu_multicast_import, int gpu, const struct ferry_segment *segment, int fd, uint64_t *object);
FAILS(ferry_gpu_multicast_add, int gpu, uint64_t object);
FAILS(ferry_gpu_multicast_bind, int gpu, uint64_t object, const struct ferry_binding *binding);
FAILS(ferry_gpu_multicast_map, int gpu, uint64_t object, size_t bytes, size_t granularity, void **pointer);
FAILS(ferry_gpu_export_dmabuf, int gpu, void *pages, size_t bytes, int *fd);
