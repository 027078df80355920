/*
 * What the rest of Ferry asks of a GPU, with no CUDA type. Without CUDA, no_cuda.py writes stubs.
 *
 * A `gpu` is the number of a CUDA context, from ferry_gpu_find_context(). Once that context has been reset or
 * destroyed, every call with the number fails and says so, without reaching the driver. A plain ordinal
 * stands for the context that ferry_gpu_find_context() would give at that moment.
 */
#ifndef FERRY_DEVICE_GPU_H
#define FERRY_DEVICE_GPU_H

#include <ferry/ferry.h>

#include "device/copy_launch.h"
#include "device/port_call.h"

struct CUstream_st;

/* ---- Contexts (context.c) ---- */

enum { FERRY_MAX_GPUS = 1024 };

/* The GPU's ordinal, as users and the driver know it. FERRY_NONE stays FERRY_NONE. */
static inline int ferry_gpu_ordinal(int gpu)
{
    return gpu % FERRY_MAX_GPUS;
}

/* The ordinal of the calling thread's GPU, or FERRY_NONE. */
int ferry_gpu_current(void);

/* The thread's context if that is on this GPU and not a green one, and else the GPU's primary context. */
int ferry_gpu_find_context(int gpu, int *context);

/* Whether the context has been reset or destroyed, as a bool or as an error. Both take FERRY_NONE. */
bool ferry_gpu_is_lost(int gpu);
int ferry_gpu_check(int gpu);

/* Starts the driver, and makes the context current if the calling thread has none. */
int ferry_gpu_open(int gpu);

/* Makes the context current for good, on a thread of Ferry's own. */
int ferry_gpu_adopt_thread(int gpu);

/* ---- Devices (gpu.c) ---- */

/* Starts the driver and checks the ordinal. It comes before any other call that takes a GPU. */
int ferry_gpu_check_ordinal(int gpu);

bool ferry_gpu_under_mps(int gpu);

/* Whether the link to another GPU of this node has atomics. This process need not see that GPU. */
bool ferry_gpu_has_peer_atomics(int gpu, const char *peers_uuid);

/* Whether its atomics on host memory are atomic with those of other processors. */
bool ferry_gpu_has_host_atomics(int gpu);

/* ---- Streams (stream.c) ---- */

struct ferry_stream;

int ferry_stream_create(int gpu, struct ferry_stream **stream);
void ferry_stream_destroy(int gpu, struct ferry_stream *stream);

/* Fills GPU memory from the host, or with zeros if `from` is NULL, and waits for that. */
int ferry_stream_fill(int gpu, struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                      uint64_t deadline);

/* A write of 4 or 8 aligned bytes. All earlier work on the stream is visible to the whole system first. */
struct ferry_store {
    void *to;
    uint64_t value;
    size_t bytes;
};

enum { FERRY_MAX_STORES = 128 };

/* These need the GPU's context to be current. */
int ferry_stream_store(struct ferry_stream *stream, const struct ferry_store *stores, unsigned count);
int ferry_stream_copy(struct ferry_stream *stream, void *to, const void *from, size_t bytes);
int ferry_stream_copy_strided(struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                              ferry_strides strides);
int ferry_stream_test(struct ferry_stream *stream); /* FERRY_AGAIN while it has work */

/* For all its work, from any context. */
int ferry_stream_wait(int gpu, struct ferry_stream *stream, uint64_t deadline);

/* The same, but it runs the thread's interrupt callback, so the caller must hold no lock. */
int ferry_stream_wait_interruptibly(int gpu, struct ferry_stream *stream, uint64_t deadline);

/* NVML's number of the GPU, which CUDA_VISIBLE_DEVICES does not change. Negative if NVML cannot tell. */
int ferry_nvml_index(const char *uuid);

/* A hash of the GPU's NVLink cluster and clique. It is 0 if there is none, or if NVML cannot tell. */
uint32_t ferry_nvml_nvlink_domain(const char *uuid);

/* Fails if NVML knows two GPUs of this node to be further apart than `most`, or to lack peer access. */
int ferry_nvml_check_p2p(const char *own_uuid, const char *peers_uuid, enum ferry_p2p_level most);

/* ---- The copy kernel (copy_launch.c) ---- */

struct ferry_copy_kernel;

/* The first load in a context may wait for its kernels. It is tested on a queue that is still unused. */
int ferry_copy_kernel_load(int gpu, struct ferry_stream *stream, struct ferry_copy_queue *queue,
                           uint64_t deadline, const struct ferry_copy_kernel **kernel);

/* Whether the code that was loaded has the multimem instructions. */
bool ferry_copy_kernel_multicasts(const struct ferry_copy_kernel *kernel);

/* Needs the kernel's context to be current. */
int ferry_copy_kernel_launch(const struct ferry_copy_kernel *kernel, struct ferry_stream *stream,
                             struct ferry_copy_launch *launch);

/* ---- The kernel that makes one call of the kernel API (port_kernel.c) ---- */

/* The first load in a context may wait for its kernels. */
int ferry_port_kernel_load(int gpu);

/* On a stream of the application's, which may be capturing. */
int ferry_port_kernel_launch(int gpu, struct CUstream_st *stream, struct ferry_port_call *call);

/* ---- Memory (gpu_memory.c). None of it belongs on the proxy thread: it may wait for kernels. ---- */

enum ferry_memory_type {
    FERRY_TYPE_PAGEABLE,
    FERRY_TYPE_PINNED, /* by the application */
    FERRY_TYPE_SHARED, /* a memfd of Ferry's */
    FERRY_TYPE_PLAIN,  /* cuMemAlloc */
    FERRY_TYPE_VMM,
    FERRY_TYPE_POOLED,
    FERRY_TYPE_MANAGED,
    FERRY_TYPE_POOL, /* no memory, but what pooled memory is imported through */
};

/* A legacy IPC handle, a fabric handle or a pool's exported pointer. */
struct ferry_handle {
    unsigned char bytes[64];
};

/* The allocation around a pointer; of VMM memory, the one mapping. */
struct ferry_allocation {
    enum ferry_memory_type type; /* the rest is void if it is pageable */
    char *base;
    size_t bytes;
    uint64_t serial; /* new even when the address is reused */
    int gpu;         /* the one that was asked, if it is on that; or else an ordinal */
    bool read_only;
    void *pool;
};

int ferry_gpu_find_allocation(int gpu, const void *pointer, struct ferry_allocation *allocation);

int ferry_gpu_alloc(int gpu, size_t bytes, void **pointer);
void ferry_gpu_free(int gpu, void *pointer);

int ferry_gpu_export_ipc(int gpu, void *base, struct ferry_handle *handle);
int ferry_gpu_open_ipc(int gpu, const struct ferry_handle *handle, void **pointer);
void ferry_gpu_close_ipc(int gpu, void *pointer);

/* Lets `gpu` reach the cuMemAlloc memory of a context on another GPU of this process. */
int ferry_gpu_enable_peer(int gpu, int owner);

/* Lets every GPU reach host pages, at the same address. */
int ferry_gpu_pin(int gpu, void *pages, size_t bytes);
void ferry_gpu_unpin(int gpu, void *pages);

/* ---- Stream-ordered pools (gpu_pool.c) ---- */

int ferry_gpu_export_pool(int gpu, void *pool, int *fd);
int ferry_gpu_import_pool(int gpu, int fd, void **pool);
void ferry_gpu_destroy_pool(int gpu, void *pool);

int ferry_gpu_export_pooled(int gpu, void *base, struct ferry_handle *handle);
int ferry_gpu_import_pooled(int gpu, void *pool, const struct ferry_handle *handle, void **pointer);
void ferry_gpu_free_pooled(int gpu, void *pointer);

/* ---- Memory for a NIC (gpu_rdma.c) ---- */

struct ferry_gpu_rdma {
    bool dmabuf, peermem; /* as far as the GPU goes */
    bool orders_writes;   /* its kernels see a NIC's writes in order */
    bool is_coherent;     /* with the CPU, as over NVLink-C2C */
};

struct ferry_gpu_rdma ferry_gpu_rdma_abilities(int gpu);

/* Of whole host pages. */
int ferry_gpu_export_dmabuf(int gpu, void *pages, size_t bytes, int *fd);

/* Makes cudaMemcpy to that cuMemAlloc memory return only once a NIC would see the bytes. Best effort. */
void ferry_gpu_finish_copies_in(int gpu, void *pointer);

/* ---- VMM (gpu_vmm.c) ---- */

/* One physical allocation, as another process is told of it. A descriptor may come with it. */
struct ferry_segment {
    uint64_t bytes;
    uint64_t has_fabric_handle;
    struct ferry_handle handle;
};

/*
 * One mapped segment that can be exported in every way that works here. Rounds `bytes` up, and reserves
 * `spare` more addresses behind them.
 */
int ferry_gpu_create_vmm(int gpu, size_t *bytes, size_t spare, void **pointer);

/* Such a segment of `segment->bytes`, exported but not mapped. A `handle` other than 0 must be released. */
int ferry_gpu_create_segment(int gpu, uint64_t *handle, struct ferry_segment *segment, int *fd);

/* These take a multicast object too. ferry_gpu_unmap_segment() undoes the first. */
int ferry_gpu_map_handle(int gpu, void *at, size_t bytes, uint64_t handle);
void ferry_gpu_release_handle(int gpu, uint64_t handle);

/* Of the segment at `base`. `fd` is -1 if there is only a fabric handle; it fails if there is neither. */
int ferry_gpu_export_segment(int gpu, void *base, struct ferry_segment *segment, int *fd);

/* Tries its fabric handle. */
int ferry_gpu_try_segment(int gpu, const struct ferry_segment *segment);

int ferry_gpu_reserve(int gpu, size_t bytes, void **pointer);
void ferry_gpu_unreserve(int gpu, void *pointer, size_t bytes);

/* By the descriptor, or else by the fabric handle. */
int ferry_gpu_map_segment(int gpu, void *at, const struct ferry_segment *segment, int fd);
void ferry_gpu_unmap_segment(int gpu, void *at, size_t bytes);

/* ---- Multicast objects (gpu_multicast.c) ---- */

struct ferry_multicast_shape {
    unsigned members;
    uint64_t bytes;
    bool by_fabric; /* or else by descriptor */
};

/* Puts `bytes`, from `within` the VMM segment that starts at `segment`, at `offset` of an object. */
struct ferry_binding {
    uint64_t offset;
    void *segment;
    uint64_t within, bytes;
};

/* Comes before the rest, and fails where the GPU or the driver has no multicast. */
int ferry_gpu_multicast_granularity(int gpu, struct ferry_multicast_shape shape, size_t *bytes);

/* Creates and exports. An `object` other than 0 takes ferry_gpu_release_handle(), even on failure. */
int ferry_gpu_multicast_create(int gpu, struct ferry_multicast_shape shape, uint64_t *object,
                               struct ferry_segment *segment, int *fd);
int ferry_gpu_multicast_import(int gpu, const struct ferry_segment *segment, int fd, uint64_t *object);

int ferry_gpu_multicast_add(int gpu, uint64_t object);

/* Binding and mapping block, with no deadline, until every member has added its GPU. */
int ferry_gpu_multicast_bind(int gpu, uint64_t object, const struct ferry_binding *binding);
void ferry_gpu_multicast_unbind(int gpu, uint64_t object, const struct ferry_binding *binding);

/* The whole object. ferry_gpu_unmap_segment() and ferry_gpu_unreserve() undo it. */
int ferry_gpu_multicast_map(int gpu, uint64_t object, size_t bytes, size_t granularity, void **pointer);

#endif
