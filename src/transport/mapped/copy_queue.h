/*
 * The host's side of the copy queue, which all cuda_ipc links of one proxy thread share. The proxy thread
 * fills and closes batches (copy_queue.c), and never calls CUDA. The copy thread launches them
 * (copy_thread.c). So when the driver blocks the copy thread, waiting kernels can still be given every batch.
 */
#ifndef FERRY_TRANSPORT_MAPPED_COPY_QUEUE_H
#define FERRY_TRANSPORT_MAPPED_COPY_QUEUE_H

#include <semaphore.h>
#include <stdalign.h>

#include "transport/mapped/batch.h"
#include "transport/mapped/watchdog.h"

/* A launch usually starts well within this. */
#define FERRY_OVERDUE_NS (50 * FERRY_US)

enum { FERRY_BOUNCE_SLOTS = 4, FERRY_BOUNCE_SLOT_BYTES = 256 << 10 };

struct ferry_pinned_queue {
    struct ferry_copy_queue shared;

    /* What the copy engine reads and writes. */
    alignas(64) uint64_t engine_finished; /* as `finished` */
    uint64_t probes_answered;
    struct ferry_claims probed, next_claims;
    unsigned char asks;

    alignas(128) char bounce[FERRY_BOUNCE_SLOTS][FERRY_BOUNCE_SLOT_BYTES];
};

struct ferry_host_queue {
    struct ferry_transport_host host;
    struct ferry_buffer *buffer;
    struct ferry_pinned_queue *pinned;
    const struct ferry_copy_kernel *kernel;
    struct ferry_error no_kernel; /* why, if there is none */
    bool prefers_engine;
    pthread_t thread;
    sem_t wake;

    /* The proxy's. */
    alignas(64) _Atomic uint64_t closed; /* batches */
    atomic_bool stops;
    struct ferry_batch_plan plans[FERRY_QUEUE_BATCHES];
    alignas(64) uint32_t turns;
    uint64_t oldest, oldest_since_ns; /* the first batch that has not finished, plus 1; 0 if there is none */
    bool is_stalled;                  /* no launch has started since a batch was overdue */
    uint64_t started_at_stall, assisted, assists;
    uint64_t turn_due_ns; /* when it takes the lookout from another queue; 0 unless it is waiting for that */
    const void *bounce_user; /* the link that has the bounce buffer, or NULL */
    struct ferry_watchdog watchdog;
    struct ferry_batch_builder builder;

    /* The copy thread's. */
    alignas(64) _Atomic uint64_t submitted;          /* the driver has accepted the batches before this */
    _Atomic uint64_t launch_of[FERRY_QUEUE_BATCHES]; /* of such a batch, its launch's number */
    _Atomic uint64_t engine_due_ns; /* until then waiting kernels leave the batches to the copy engine */
    atomic_bool sleeps, is_broken;
    atomic_bool has_context_ended; /* known only once it is broken */
    struct ferry_error failure;    /* the stream or its context is lost, or the driver has refused a batch */
};

/* ferry_copy_thread_stop() releases it. */
int ferry_copy_thread_start(const struct ferry_transport_host *host, struct ferry_host_queue **queue);
void ferry_copy_thread_stop(struct ferry_host_queue *queue);

/* How many batches have. [finished] Pairs with a kernel's release, or the fence ahead of a stream's store. */
static inline uint64_t ferry_copy_queue_finished(const struct ferry_host_queue *queue)
{
    const uint64_t by_kernels = __atomic_load_n(&queue->pinned->shared.finished, __ATOMIC_ACQUIRE);
    const uint64_t by_engine = __atomic_load_n(&queue->pinned->engine_finished, __ATOMIC_ACQUIRE);
    return by_kernels > by_engine ? by_kernels : by_engine;
}

/* The rest is for the proxy thread. */

/*
 * Adds as much of an op as there is room for, and counts that in `*added`, which starts at 0. Once all of it
 * is in, returns how many batches must have finished for it to be complete. Until then it returns 0.
 */
uint64_t ferry_copy_queue_add(struct ferry_host_queue *queue, const struct ferry_op *op, bool same_gpu,
                              uint64_t *added);

/* Hands over what was added, and calls waiting kernels to a batch that is overdue. */
void ferry_copy_queue_progress(struct ferry_host_queue *queue);

/* For a link that waits for the queue. Leaves a stall that it has not `seen` yet in `stall`. */
void ferry_copy_queue_watch(struct ferry_host_queue *queue, uint64_t *seen, struct ferry_error *stall);

#endif
