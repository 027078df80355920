/*
 * Turning ops into work on one stream: the driver's copies, its stores, or entries for the list kernel.
 * All of it runs on the copy thread.
 */
#ifndef FERRY_TRANSPORT_MAPPED_DISPATCH_H
#define FERRY_TRANSPORT_MAPPED_DISPATCH_H

#include <stdalign.h>
#include <stdatomic.h>

#include "transport/mapped/copy_policy.h"
#include "transport/mapped/hazards.h"

/* Holds all that a plain op needs, since each cache line that the proxy wrote is a miss. */
struct ferry_copy_desc {
    alignas(64) struct ferry_op *op;
    struct ferry_link *link;
    char *to;
    const char *from; /* NULL for a value */
    uint64_t bytes, value;
    enum ferry_op_kind kind;
    struct ferry_end to_end, from_end;
    bool fenced, strided, is_run, is_hop;
    struct ferry_copy_policy policy;
};

enum { FERRY_DESC_BUFFERS = 16 };

/* What the GPU writes and reads, in pinned memory. */
struct ferry_dispatch_words {
    alignas(64) uint64_t finished; /* the last report */
    alignas(64) struct ferry_list_entry desc_buffers[FERRY_DESC_BUFFERS][FERRY_DESC_BUFFER_LIST];
};

/* What is held back goes to the stream in this order: the list, then the stores. */
struct ferry_dispatch {
    const struct ferry_transport_host *host;
    int context; /* the number of the application's, or of Ferry's own */
    bool own_context;
    struct ferry_stream *stream;                                  /* the host's, or one in the own context */
    const struct ferry_list_kernel *kernel, *applications_kernel; /* the same, without an own context */
    struct ferry_error no_kernel;                                 /* why, if there is none */
    struct ferry_error broken;                                    /* the stream or its context is lost */
    uint64_t calls;                                               /* to the driver, so far */
    atomic_bool stops;                                            /* set by another thread */
    atomic_bool awaits_stream;                                    /* read by another thread */

    struct ferry_copy_list list;
    uint64_t list_bytes;
    struct ferry_hazards hazards;

    struct ferry_dispatch_words *words;
    uint64_t reported;                                /* the last count that was submitted */
    uint64_t desc_buffers_used;                       /* in turn */
    uint64_t desc_buffer_free_at[FERRY_DESC_BUFFERS]; /* once `finished` has reached this */

    struct ferry_store stores[FERRY_MAX_STORES];
    unsigned store_count;
    bool stores_hold_data;
};

static inline struct ferry_copy_desc ferry_copy_desc_of(struct ferry_op *op, struct ferry_link *link,
                                                        struct ferry_copy_policy policy)
{
    return (struct ferry_copy_desc){.op = op,
                                    .link = link,
                                    .to = op->to->base + op->to_offset,
                                    .from = op->from ? op->from->base + op->from_offset : NULL,
                                    .bytes = op->bytes,
                                    .value = op->value,
                                    .kind = op->kind,
                                    .to_end = ferry_end_of(op->to),
                                    .from_end = op->from
                                                    ? ferry_end_of(op->from)
                                                    : (struct ferry_end){FERRY_REACH_CPU, FERRY_TYPE_SHARED},
                                    .fenced = op->fenced,
                                    .is_hop = op->is_hop,
                                    .strided = op->strides.blocks > 0,
                                    .is_run = op->pieces != NULL,
                                    .policy = policy};
}

/* Gives the thread its context. Tries the stream's stores, and the list kernel, which it can do without. */
int ferry_dispatch_start(struct ferry_dispatch *dispatch, const struct ferry_transport_host *host,
                         struct ferry_dispatch_words *words);

/* From any thread, once the copy thread has ended. */
void ferry_dispatch_stop(struct ferry_dispatch *dispatch);

/* As in ferry_link. From any thread, once it has started. */
uint32_t ferry_dispatch_multicast_sources(const struct ferry_dispatch *dispatch);

/*
 * Comes before any use of the stream. A reset of the application's context leaves its failure in `broken`,
 * even with an own context, since the reset has also unpinned what that reads and writes.
 */
void ferry_dispatch_check_context(struct ferry_dispatch *dispatch);

/* `scratch` is a pinned word that is reserved for this op until it has finished. */
int ferry_dispatch_add(struct ferry_dispatch *dispatch, const struct ferry_copy_desc *desc,
                       uint64_t *scratch);

/* Submits what is held back, and then a store of `count` to `finished`. A failure is left in `broken`. */
void ferry_dispatch_report(struct ferry_dispatch *dispatch, uint64_t count);

#endif
