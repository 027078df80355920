/* The kernels that post the copies of ferry-bench put, and that fill and check their slots. */
#include "bench/put/put_kernels.h"

#include "bench/common/narrow_kernel.h"

/* A strided destination has a gap after each block. */
WORKER_FN uint64_t stride_factor(const struct copy_plan *plan)
{
    return plan->op == PUT_OP_STRIDED ? 2 : 1;
}

/* Unless they are to be adjacent, the slots are shuffled so that no two copies can be coalesced. */
WORKER_FN uint64_t destination_of(const struct copy_plan *plan, uint64_t slot)
{
    const uint64_t place = plan->op == PUT_OP_ADJACENT ? slot : ~(slot * 0x9e3779b1) & (plan->slots - 1);
    return plan->dst_offset + place * plan->bytes * stride_factor(plan);
}

WORKER_FN int post_all(const struct post_copies_arguments *in, struct worker self, enum put_op op)
{
    const struct copy_plan *plan = &in->plan;
    const uint64_t block = plan->bytes / plan->blocks;
    const ferry_strides strides = {plan->blocks, 2 * block, block};
    int status = FERRY_OK;
    for (uint64_t i = 0; i < in->iters && status == FERRY_OK; i++) {
        const uint64_t slot = (i * self.count + self.id) & (plan->slots - 1);
        const uint64_t to = destination_of(plan, slot);
        const uint64_t from = slot * plan->bytes;
        if (op == PUT_OP_STRIDED)
            status = ferry_put_strided(&in->port, in->data, to, in->data, from, block, strides);
        else if (op == PUT_OP_GET)
            status = ferry_get(&in->port, in->data, to, in->data, from, plan->bytes);
        else if (op == PUT_OP_INLINE)
            status = ferry_put_inline(&in->port, in->data, to, *(const ferry_any_word *)(in->base + from), 8);
        else
            status = ferry_put(&in->port, in->data, to, in->data, from, plan->bytes);
    }
    return status;
}

/* Each call has a loop of its own, so that none pays for the others' registers. */
NARROW_KERNEL(post_copies, PUT_THREADS)
{
    const enum put_op op = in->plan.op;
    const int status = op == PUT_OP_STRIDED  ? post_all(in, self, PUT_OP_STRIDED)
                       : op == PUT_OP_GET    ? post_all(in, self, PUT_OP_GET)
                       : op == PUT_OP_INLINE ? post_all(in, self, PUT_OP_INLINE)
                                             : post_all(in, self, PUT_OP_PUT);
    in->statuses[self.id] = status == FERRY_OK ? ferry_flush(&in->port) : status;
}

KERNEL(post_widely)
{
    const int status = post_all(&in->copies, self, in->copies.plan.op);
    in->copies.statuses[self.id] = status == FERRY_OK ? ferry_flush(&in->copies.port) : status;
}

WORKER_FN int copy_by_crew(const struct post_copies_arguments *in, uint64_t to, uint64_t from)
{
    const uint64_t bytes = in->plan.bytes;
    if (in->plan.op == PUT_OP_GET)
        return in->crew == CREW_WARP ? ferry_get_warp(&in->port, in->data, to, in->data, from, bytes)
                                     : ferry_get_block(&in->port, in->data, to, in->data, from, bytes);
    return in->crew == CREW_WARP ? ferry_put_warp(&in->port, in->data, to, in->data, from, bytes)
                                 : ferry_put_block(&in->port, in->data, to, in->data, from, bytes);
}

/* A crew makes the copies of its threads one after another. On a CPU, each thread is a crew. */
NARROW_KERNEL(post_by_crews, PUT_THREADS)
{
    const struct post_copies_arguments *copies = &in->copies;
    const struct copy_plan *plan = &copies->plan;
    const unsigned size = FERRY_WARP_SIZE == 1 || copies->crew == CREW_WARP ? FERRY_WARP_SIZE : self.count;
    const unsigned first = self.id / size * size;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < copies->iters && status == FERRY_OK; i++)
        for (unsigned id = first; id < first + size && status == FERRY_OK; id++) {
            const uint64_t slot = (i * self.count + id) & (plan->slots - 1);
            status = copy_by_crew(copies, destination_of(plan, slot), slot * plan->bytes);
        }
    copies->statuses[self.id] = status == FERRY_OK && self.id == first ? ferry_flush(&copies->port) : status;
}

/* What a verifier takes at a time. GPU threads are fastest on adjacent words, and CPU threads on distant
 * ones. */
#ifdef __CUDACC__
#define CHUNK_BYTES 8
#else
#define CHUNK_BYTES 65536
#endif

/* No byte of it is 0. */
WORKER_FN uint64_t source_word(uint64_t run, uint64_t index)
{
    const uint64_t mixed = (index + run * 0x51ed27) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) | 0x0101010101010101;
}

/* Writes or checks the source's bytes from `at` on, or else zeros. Returns how many are wrong. */
WORKER_FN uint64_t fill_or_check(const struct slot_verifier_arguments *in, unsigned char *place, uint64_t at,
                                 uint64_t bytes, bool has_data)
{
    const bool checks = in->step == SLOTS_CHECK;
    const uint64_t run = in->run;
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < bytes;) {
        const uint64_t word = has_data ? source_word(run, (at + i) / 8) : 0;
        if (bytes - i >= 8 && ((at + i) | (uint64_t)(place + i)) % 8 == 0) {
            ferry_any_word *whole = (ferry_any_word *)(place + i);
            if (!checks)
                *whole = word;
            if (!checks || *whole == word) {
                i += 8;
                continue;
            }
        }
        const unsigned char byte = (unsigned char)(word >> (at + i) % 8 * 8);
        if (checks)
            wrong += place[i] != byte;
        else
            place[i] = byte;
        i++;
    }
    return wrong;
}

/* Clears or checks the destination of the source's bytes from `at` to `end`, block by block. */
WORKER_FN uint64_t fill_or_check_destination(const struct slot_verifier_arguments *in, uint64_t at,
                                             uint64_t end)
{
    const struct copy_plan *plan = &in->plan;
    const uint64_t block = plan->bytes / plan->blocks;
    uint64_t wrong = 0;
    while (at < end) {
        const uint64_t slot = at / plan->bytes;
        const uint64_t within = at - slot * plan->bytes;
        const uint64_t in_block = within % block;
        const uint64_t bytes = block - in_block < end - at ? block - in_block : end - at;
        unsigned char *destination =
            in->base + destination_of(plan, slot) + (within - in_block) * stride_factor(plan) + in_block;
        wrong += fill_or_check(in, destination, at, bytes, in->step == SLOTS_CHECK && slot < in->copies);
        if (stride_factor(plan) > 1)
            wrong += fill_or_check(in, destination + block, at, bytes, false);
        at += bytes;
    }
    return wrong;
}

KERNEL(slot_verifier)
{
    const uint64_t total = in->plan.slots * in->plan.bytes;
    uint64_t wrong = 0;
    for (uint64_t at = (uint64_t)self.id * CHUNK_BYTES; at < total;
         at += (uint64_t)self.count * CHUNK_BYTES) {
        const uint64_t bytes = total - at < CHUNK_BYTES ? total - at : CHUNK_BYTES;
        wrong += in->step == SLOTS_FILL ? fill_or_check(in, in->base + at, at, bytes, true)
                                        : fill_or_check_destination(in, at, at + bytes);
    }
    in->wrong[self.id] = wrong;
}
