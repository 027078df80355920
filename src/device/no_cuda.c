/* The GPU calls of a build without CUDA. No GPU opens, so only the first few are ever made. */
#include "device/gpu.h"

#include "base/status.h"
#include "device/kernel.h"
#include "device/user_stream.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int absent(void)
{
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "Ferry was built without CUDA");
}

int ferry_gpu_count(int *count)
{
    if (count)
        *count = 0;
    return absent();
}

int ferry_gpu_query_sized(int gpu, ferry_gpu_info *info, size_t size)
{
    return absent();
}

int ferry_gpu_current(void)
{
    return FERRY_NONE;
}

int ferry_gpu_open(int gpu)
{
    return absent();
}

bool ferry_gpu_under_mps(int gpu)
{
    return false;
}

bool ferry_gpu_loads_lazily(void)
{
    return false;
}

bool ferry_gpu_has_host_atomics(int gpu)
{
    return false;
}

bool ferry_gpu_has_peer_atomics(int gpu, const char *peers_uuid)
{
    return false;
}

int ferry_gpu_find_context(int gpu, int *context)
{
    return absent();
}

bool ferry_gpu_is_lost(int gpu)
{
    return false;
}

int ferry_gpu_check(int gpu)
{
    return FERRY_OK;
}

int ferry_gpu_check_ordinal(int gpu)
{
    return absent();
}

int ferry_gpu_own_context(int gpu, int *context)
{
    return absent();
}

int ferry_gpu_adopt_thread(int gpu)
{
    return absent();
}

int ferry_stream_create(int gpu, struct ferry_stream **stream)
{
    return absent();
}

void ferry_stream_destroy(int gpu, struct ferry_stream *stream)
{
}

int ferry_stream_fill(int gpu, struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                      uint64_t deadline)
{
    return absent();
}

int ferry_stream_store(struct ferry_stream *stream, const struct ferry_store *stores, unsigned count)
{
    return absent();
}

int ferry_stream_copy(struct ferry_stream *stream, void *to, const void *from, size_t bytes)
{
    return absent();
}

int ferry_stream_copy_strided(struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                              ferry_strides strides)
{
    return absent();
}

int ferry_stream_test(struct ferry_stream *stream)
{
    return absent();
}

int ferry_stream_wait(int gpu, struct ferry_stream *stream, uint64_t deadline)
{
    return absent();
}

int ferry_list_kernel_load(int gpu, struct ferry_stream *stream, struct ferry_list_entry *scratch,
                           uint64_t deadline, const struct ferry_list_kernel **kernel)
{
    return absent();
}

int ferry_list_kernel_launch(const struct ferry_list_kernel *kernel, struct ferry_stream *stream,
                             struct ferry_copy_list *list)
{
    return absent();
}

int ferry_list_kernel_launch_guarded(const struct ferry_list_kernel *kernel, struct ferry_stream *stream,
                                     struct ferry_copy_list *list)
{
    return absent();
}

int ferry_kernel_load(int gpu, const unsigned char *fatbin, const char *name,
                      const struct ferry_kernel **kernel)
{
    return absent();
}

int ferry_kernel_launch(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                        struct CUstream_st *stream, void *parameter)
{
    return absent();
}

int ferry_stream_is_capturing(int gpu, struct CUstream_st *stream, bool *is_capturing)
{
    return absent();
}

int ferry_stream_identify(int gpu, struct CUstream_st *stream, struct ferry_stream_identity *identity)
{
    return absent();
}

int ferry_stream_follow(int gpu, struct CUstream_st *stream, struct CUstream_st *leader)
{
    return absent();
}

int ferry_stream_record(int gpu, struct CUstream_st *leader, struct CUevent_st **event)
{
    return absent();
}

int ferry_stream_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event)
{
    return absent();
}

void ferry_gpu_destroy_event(int gpu, struct CUevent_st *event)
{
}

int ferry_capture_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event)
{
    return absent();
}

int ferry_capture_record(int gpu, struct CUstream_st *stream, struct CUevent_st *event,
                         struct ferry_record_node *captured)
{
    return absent();
}

int ferry_stream_await_count(int gpu, struct CUstream_st *stream, const uint64_t *count, uint64_t goal)
{
    return absent();
}

int ferry_gpu_wait(int gpu)
{
    return absent();
}

int ferry_gpu_find_residence(int gpu, const void *pointer, enum ferry_residence *residence)
{
    return absent();
}

unsigned ferry_gpu_processors(int gpu)
{
    return 0;
}

int ferry_port_kernel_load(int gpu)
{
    return absent();
}

int ferry_port_kernel_launch(int gpu, struct CUstream_st *stream, struct ferry_port_call *call)
{
    return absent();
}

int ferry_gpu_find_allocation(int gpu, const void *pointer, struct ferry_allocation *allocation)
{
    return absent();
}

int ferry_gpu_alloc(int gpu, size_t bytes, void **pointer)
{
    return absent();
}

void ferry_gpu_free_pooled(int gpu, void *pointer)
{
}

void ferry_gpu_free(int gpu, void *pointer)
{
}

int ferry_gpu_export_ipc(int gpu, void *base, struct ferry_handle *handle)
{
    return absent();
}

int ferry_gpu_open_ipc(int gpu, const struct ferry_handle *handle, void **pointer)
{
    return absent();
}

void ferry_gpu_close_ipc(int gpu, void *pointer)
{
}

int ferry_gpu_enable_peer(int gpu, int owner)
{
    return absent();
}

int ferry_gpu_pin(int gpu, void *pages, size_t bytes)
{
    return absent();
}

void ferry_gpu_unpin(int gpu, void *pages)
{
}

int ferry_gpu_export_pool(int gpu, void *pool, int *fd)
{
    return absent();
}

int ferry_gpu_import_pool(int gpu, int fd, void **pool)
{
    return absent();
}

void ferry_gpu_destroy_pool(int gpu, void *pool)
{
}

int ferry_gpu_export_pooled(int gpu, void *base, struct ferry_handle *handle)
{
    return absent();
}

int ferry_gpu_import_pooled(int gpu, void *pool, const struct ferry_handle *handle, void **pointer)
{
    return absent();
}

int ferry_gpu_create_vmm(int gpu, size_t *bytes, void **pointer)
{
    return absent();
}

int ferry_gpu_export_segment(int gpu, void *base, struct ferry_segment *segment, int *fd)
{
    return absent();
}

int ferry_gpu_try_segment(int gpu, const struct ferry_segment *segment)
{
    return absent();
}

int ferry_gpu_reserve(int gpu, size_t bytes, void **pointer)
{
    return absent();
}

void ferry_gpu_unreserve(int gpu, void *pointer, size_t bytes)
{
}

int ferry_gpu_map_segment(int gpu, void *at, const struct ferry_segment *segment, int fd)
{
    return absent();
}

void ferry_gpu_unmap_segment(int gpu, void *at, size_t bytes)
{
}

int ferry_gpu_multicast_granularity(int gpu, struct ferry_multicast_shape shape, size_t *bytes)
{
    return absent();
}

int ferry_gpu_multicast_create(int gpu, struct ferry_multicast_shape shape, uint64_t *object,
                               struct ferry_segment *segment, int *fd)
{
    return absent();
}

int ferry_gpu_multicast_import(int gpu, const struct ferry_segment *segment, int fd, uint64_t *object)
{
    return absent();
}

void ferry_gpu_multicast_release(int gpu, uint64_t object)
{
}

int ferry_gpu_multicast_add(int gpu, uint64_t object)
{
    return absent();
}

int ferry_gpu_multicast_bind(int gpu, uint64_t object, const struct ferry_binding *binding)
{
    return absent();
}

void ferry_gpu_multicast_unbind(int gpu, uint64_t object, const struct ferry_binding *binding)
{
}

int ferry_gpu_multicast_map(int gpu, uint64_t object, size_t bytes, size_t granularity, void **pointer)
{
    return absent();
}

bool ferry_list_kernel_spreads(const struct ferry_list_kernel *kernel)
{
    return false;
}

struct ferry_gpu_rdma ferry_gpu_rdma_abilities(int gpu)
{
    return (struct ferry_gpu_rdma){false, false, false};
}

int ferry_gpu_export_dmabuf(int gpu, void *pages, size_t bytes, int *fd)
{
    return absent();
}

void ferry_gpu_finish_copies_in(int gpu, void *pointer)
{
}
