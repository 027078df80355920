/* Filling one batch of the copy queue with ops. It runs on the proxy thread. */
#ifndef FERRY_TRANSPORT_MAPPED_BATCH_H
#define FERRY_TRANSPORT_MAPPED_BATCH_H

#include "transport/mapped/hazards.h"
#include "transport/transport.h"

/* The most of a copy that a batch takes. */
#define FERRY_BATCH_BYTES ((uint64_t)1 << 30)

/* A run takes copies of up to 128 KiB. The GPU needs longer for a longer one than the proxy does. */
enum { FERRY_RUN_SHIFT = 17 };

/* What only the host needs to know of a batch. */
struct ferry_batch_plan {
    uint64_t bytes;
    bool is_for_engine; /* so no kernel claims it */
    bool needs_sm;      /* so the copy engine could not run it while a kernel fills the GPU */
};

struct ferry_batch_builder {
    struct ferry_batch *batch; /* NULL while none is open */
    struct ferry_batch_header header;
    struct ferry_batch_plan plan;
    uint64_t weight;
    bool has_long_entry; /* or another that only a launch by value can run */
    struct ferry_copy_entry signals[FERRY_BATCH_SIGNALS];
    struct ferry_hazards hazards;
};

/* Whether the copy engine cannot do it at all. */
static inline bool ferry_op_needs_kernel(const struct ferry_op *op)
{
    return op->kind == FERRY_OP_ADD || op->kind == FERRY_OP_ADD_BEHIND || op->kind == FERRY_OP_DRAIN ||
           op->to->reach == FERRY_REACH_MULTICAST;
}

void ferry_batch_open(struct ferry_batch_builder *builder, struct ferry_batch *batch, bool is_for_engine);

/*
 * Adds an op whose ends the GPU reaches, or of a run the pieces from `*added` on. Returns false if the rest
 * needs another batch. An empty batch takes at least one piece.
 */
bool ferry_batch_add(struct ferry_batch_builder *builder, const struct ferry_op *op, bool same_gpu,
                     uint64_t *added);

void ferry_batch_close(struct ferry_batch_builder *builder, uint64_t number, uint32_t turn);

#endif
