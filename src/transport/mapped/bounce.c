#include "transport/mapped/bounce.h"

/* One of a part's two copies: into the slot, where its blocks are packed, or out of it. */
static struct ferry_op half_of(const struct ferry_op *op, uint64_t first_byte,
                               const struct ferry_memory *slots, unsigned slot, bool fills)
{
    struct ferry_op half = ferry_op_part(op, first_byte, FERRY_BOUNCE_SLOT_BYTES);
    half.kind = FERRY_OP_PUT;
    half.is_hop = true;
    *(fills ? &half.to : &half.from) = slots;
    *(fills ? &half.to_offset : &half.from_offset) = (uint64_t)slot * FERRY_BOUNCE_SLOT_BYTES;
    *(fills ? &half.strides.to_stride : &half.strides.from_stride) = half.bytes;
    return half;
}

static void copy_on_cpu(struct ferry_op half)
{
    ferry_op_execute_on_cpu(&half, 0, ferry_op_bytes(&half));
}

bool ferry_bounce_advance(struct ferry_bounce *bounce, struct ferry_host_queue *queue,
                          const struct ferry_op *op, bool same_gpu)
{
    const struct ferry_memory slots = {.base = queue->pinned->bounce[0], .reach = FERRY_REACH_PINNED};
    const bool from_gpu = op->to->reach == FERRY_REACH_CPU;
    if (queue->bounce_user && queue->bounce_user != bounce)
        return false;
    queue->bounce_user = bounce;

    unsigned slot = bounce->retired % FERRY_BOUNCE_SLOTS;
    if (bounce->retired != bounce->sent && bounce->slots[slot].batches <= ferry_copy_queue_finished(queue)) {
        if (from_gpu)
            copy_on_cpu(half_of(op, bounce->slots[slot].first_byte, &slots, slot, false));
        bounce->retired++;
    }
    slot = bounce->sent % FERRY_BOUNCE_SLOTS;
    if (bounce->sent - bounce->retired < FERRY_BOUNCE_SLOTS && bounce->sent_bytes < ferry_op_bytes(op)) {
        const struct ferry_op on_gpu = half_of(op, bounce->sent_bytes, &slots, slot, from_gpu);
        if (!from_gpu)
            copy_on_cpu(half_of(op, bounce->sent_bytes, &slots, slot, true));
        bounce->slots[slot].first_byte = bounce->sent_bytes;
        bounce->slots[slot].batches = ferry_copy_queue_add(queue, &on_gpu, same_gpu, &(uint64_t){0});
        if (bounce->slots[slot].batches != 0) {
            bounce->sent++;
            bounce->sent_bytes += ferry_op_bytes(&on_gpu);
        }
    }
    if (bounce->retired != bounce->sent || bounce->sent_bytes < ferry_op_bytes(op))
        return false;
    *bounce = (struct ferry_bounce){.sent = 0};
    queue->bounce_user = NULL;
    return true;
}
