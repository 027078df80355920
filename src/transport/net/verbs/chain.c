/*
 * Ops become requests here, with what it takes to keep them in order. On one queue pair:
 *   - writes are placed in any order, even to the same bytes: ConnectX-5 and later do that under adaptive
 *     routing, and nothing tells whether it is on;
 *   - a read or an add follows earlier writes, and a completion covers all earlier requests;
 *   - a request passes earlier reads and adds unless it has a fence, which does not wait for writes;
 *   - what goes to different kinds of memory, or to a GPU that does not order it, shows in any order;
 *   - a write to a GPU may complete before it shows;
 *   - a read of memory returns only after the NIC's earlier writes to that kind of memory show.
 *
 * So a signal is an add, which costs no wait. A write that has to follow others goes behind a read and a
 * fence, which costs a round trip.
 */
#include "transport/net/verbs/link.h"

enum hazard {
    /* Data that has been written at the peer, with no read behind it. */
    HOST_DATA = FERRY_VERBS_HOST,
    GPU_DATA = FERRY_VERBS_GPU,
    DATA = HOST_DATA | GPU_DATA,
    /* The same with a read behind it, and no fence behind that. */
    FLUSHING_SHIFT = 3,
    FLUSHING = DATA << FLUSHING_SHIFT,
    /* With no fence behind them. */
    GETS = 1 << 5,
    ADDS = 1 << 6, /* except signals, which nothing has to follow */
    /* The chain cannot end without a flush. */
    REMOTE_GPU_WRITTEN = 1 << 7,
    LOCAL_GPU_WRITTEN = 1 << 8,
};

/* Such an op ends its chain, so that what waits for it can start while the others are on the wire. */
enum { LONG_OP = 2 << 20, LONG_HOP = 32 << 10 };

struct builder {
    struct ferry_verbs_link *verbs;
    struct ferry_verbs_request *next, *end;
    uint32_t inline_bytes; /* for payloads */
};

static inline void fill(struct ferry_verbs_request *request, enum ibv_wr_opcode opcode, unsigned flags,
                        struct ferry_verbs_addr own, struct ferry_verbs_addr remote, uint64_t bytes)
{
    request->work.opcode = opcode;
    request->work.send_flags = flags;
    request->work.wr.rdma.remote_addr = remote.address;
    request->work.wr.rdma.rkey = remote.key;
    request->piece.addr = own.address;
    request->piece.length = (uint32_t)bytes;
    request->piece.lkey = own.key;
}

static inline struct ferry_verbs_addr remote_addr(const struct ferry_memory *memory, uint64_t offset)
{
    return (struct ferry_verbs_addr){(uintptr_t)memory->base + offset, ferry_verbs_remote_key(memory)};
}

static struct ferry_verbs_addr local_sink(const struct ferry_verbs_link *verbs)
{
    return (struct ferry_verbs_addr){(uintptr_t)&verbs->nic->scratch->sink, verbs->nic->scratch_mr->lkey};
}

/* ---- Fences and flushes ---- */

static unsigned fence_for(struct ferry_verbs_link *verbs, uint32_t hazards)
{
    if (!(verbs->hazards & hazards))
        return 0;
    verbs->hazards &= ~(uint32_t)(FLUSHING | GETS | ADDS);
    if (!(verbs->hazards & DATA))
        ferry_verbs_ranges_clear(&verbs->written);
    return IBV_SEND_FENCE;
}

/* For host data it reads the peer's scratch words: the data's own op may complete, and its region go, before
 * this. */
static void flush_remote(struct builder *builder, enum hazard data)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const struct ferry_verbs_addr scratch = {verbs->remote_scratch, verbs->remote_scratch_key};
    fill(builder->next++, IBV_WR_RDMA_READ, fence_for(verbs, ADDS), local_sink(verbs),
         data == GPU_DATA ? verbs->remote_gpu_addr : scratch, 1);
    verbs->hazards |= (verbs->hazards & data) << FLUSHING_SHIFT;
    verbs->hazards &= ~(uint32_t)(data == GPU_DATA ? GPU_DATA | REMOTE_GPU_WRITTEN : HOST_DATA);
}

/* To send a byte of what a get has written, the NIC must read it. That saves a loopback queue pair. */
static void flush_local(struct builder *builder)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const struct ferry_verbs_addr sink = {verbs->remote_scratch + offsetof(struct ferry_verbs_scratch, sink),
                                          verbs->remote_scratch_key};
    fill(builder->next++, IBV_WR_RDMA_WRITE, fence_for(verbs, GETS), verbs->local_gpu_addr, sink, 1);
    verbs->hazards &= ~(uint32_t)LOCAL_GPU_WRITTEN;
}

static struct ferry_verbs_range range_of(const struct ferry_verbs_link *verbs, uint64_t address,
                                         uint64_t bytes)
{
    return (struct ferry_verbs_range){address, address + bytes, verbs->chains_made};
}

static bool is_atomic(const struct ferry_op *op)
{
    return op->kind == FERRY_OP_ADD || op->kind == FERRY_OP_ADD_BEHIND ||
           (op->kind == FERRY_OP_SIGNAL_BEHIND && ferry_verbs_signals_by_atomics(op->to));
}

static bool is_flag(const struct ferry_op *op)
{
    return op->kind == FERRY_OP_ADD_BEHIND || op->kind == FERRY_OP_SIGNAL_BEHIND;
}

/* The kinds of earlier data that the rest of the op could pass, and must not. */
static uint32_t pending_writes_of(const struct ferry_verbs_link *verbs, const struct ferry_op *op)
{
    if (op->kind == FERRY_OP_PUT || op->kind == FERRY_OP_INLINE) {
        const uint64_t address = remote_addr(op->to, op->to_offset + verbs->taken).address;
        const struct ferry_verbs_range range = range_of(verbs, address, op->bytes - verbs->taken);
        return ferry_verbs_ranges_overlap(&verbs->written, range) ? DATA : 0;
    }
    if (!is_flag(op))
        return 0;
    const uint32_t mem_kind = ferry_verbs_remote_mem_kind(op->to);
    return !is_atomic(op) || mem_kind & FERRY_VERBS_UNORDERED ? DATA : DATA & ~mem_kind;
}

/*
 * Adds one of the flushes that must come before an op that waits for the others. Returns false if none is
 * due. A link that avoids fences ends its chain instead, until all earlier requests have completed.
 */
static bool flush_ahead(struct builder *builder, uint32_t pending_writes)
{
    const uint32_t hazards = builder->verbs->hazards;
    if (builder->verbs->avoids_fences &&
        hazards & (pending_writes | pending_writes << FLUSHING_SHIFT | GETS | ADDS)) {
        builder->end = builder->next;
        return true;
    }
    if (hazards & LOCAL_GPU_WRITTEN)
        flush_local(builder);
    else if (hazards & pending_writes)
        flush_remote(builder, hazards & pending_writes & GPU_DATA ? GPU_DATA : HOST_DATA);
    return hazards & (LOCAL_GPU_WRITTEN | pending_writes);
}

/* The flags for the request that follows those flushes. */
static unsigned fence_behind(struct ferry_verbs_link *verbs, uint32_t pending_writes)
{
    return fence_for(verbs, GETS | ADDS | pending_writes << FLUSHING_SHIFT);
}

static inline void record_write(struct ferry_verbs_link *verbs, uint32_t mem_kind,
                                struct ferry_verbs_addr addr, bool is_data)
{
    if (mem_kind == FERRY_VERBS_HOST) {
        verbs->hazards |= is_data ? HOST_DATA : 0;
        return;
    }
    verbs->hazards |= REMOTE_GPU_WRITTEN | (is_data ? GPU_DATA : 0);
    verbs->remote_gpu_addr = addr;
}

/* ---- The kinds of op ---- */

static void add_put(struct builder *builder, const struct ferry_op *op, unsigned flags, uint64_t first,
                    uint64_t bytes)
{
    const struct ferry_verbs_key *key = ferry_own_key(op->from, builder->verbs->nic->iface);
    const struct ferry_verbs_addr from = {(uintptr_t)op->from->base + op->from_offset + first, key->lkey};
    const struct ferry_verbs_addr to = remote_addr(op->to, op->to_offset + first);
    const uint32_t mem_kind = ferry_verbs_remote_mem_kind(op->to);
    if (bytes <= builder->inline_bytes && key->rkey.mem_kind == FERRY_VERBS_HOST)
        flags |= IBV_SEND_INLINE;
    fill(builder->next++, IBV_WR_RDMA_WRITE, flags, from, to, bytes);
    record_write(builder->verbs, mem_kind, to, true);
    ferry_verbs_ranges_add(&builder->verbs->written, range_of(builder->verbs, to.address, bytes));
}

static void add_get(struct builder *builder, const struct ferry_op *op, unsigned flags, uint64_t first,
                    uint64_t bytes)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const struct ferry_verbs_key *key = ferry_own_key(op->to, verbs->nic->iface);
    const struct ferry_verbs_addr to = {(uintptr_t)op->to->base + op->to_offset + first, key->lkey};
    fill(builder->next++, IBV_WR_RDMA_READ, flags, to, remote_addr(op->from, op->from_offset + first), bytes);
    verbs->hazards |= GETS;
    if (key->rkey.mem_kind & FERRY_VERBS_UNORDERED) {
        verbs->hazards |= LOCAL_GPU_WRITTEN;
        verbs->local_gpu_addr = to;
    }
    /* Inline data is copied as it is posted, which no fence delays. */
    verbs->gets_end = verbs->chains_made + 1;
    builder->inline_bytes = 0;
}

static void add_value(struct builder *builder, const struct ferry_op *op, unsigned flags)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const struct ferry_verbs_addr to = remote_addr(op->to, op->to_offset);
    struct ferry_verbs_addr from = {(uintptr_t)&op->value, 0};
    if (verbs->values) {
        uint64_t *word = &verbs->values[verbs->next_value];
        verbs->next_value = (verbs->next_value + 1) % verbs->depth;
        *word = op->value;
        from = (struct ferry_verbs_addr){(uintptr_t)word, verbs->values_mr->lkey};
    }
    fill(builder->next++, IBV_WR_RDMA_WRITE, flags | (verbs->values ? 0 : IBV_SEND_INLINE), from, to,
         op->bytes);
    /*
     * The next signal behind puts must not pass this one, or the older count would stay. It may go to a bare
     * signal's word too, but as an atomic it passes no write.
     */
    record_write(verbs, ferry_verbs_remote_mem_kind(op->to), to,
                 op->kind != FERRY_OP_SIGNAL || !ferry_verbs_signals_by_atomics(op->to));
    if (op->kind == FERRY_OP_INLINE)
        ferry_verbs_ranges_add(&verbs->written, range_of(verbs, to.address, op->bytes));
}

static void add_atomic(struct builder *builder, const struct ferry_op *op, unsigned flags)
{
    struct ferry_verbs_request *request = builder->next++;
    const struct ferry_verbs_addr to = remote_addr(op->to, op->to_offset);
    const bool is_signal = op->kind == FERRY_OP_SIGNAL_BEHIND;
    fill(request, IBV_WR_ATOMIC_FETCH_AND_ADD, flags, local_sink(builder->verbs), to, sizeof(uint64_t));
    request->work.wr.atomic.remote_addr = to.address;
    request->work.wr.atomic.compare_add = is_signal ? op->increment : op->value;
    request->work.wr.atomic.rkey = to.key;
    record_write(builder->verbs, ferry_verbs_remote_mem_kind(op->to), to, !is_signal);
    builder->verbs->hazards |= is_signal ? 0 : ADDS;
}

/* Returns whether that was the last part. */
static bool add_part(struct builder *builder, const struct ferry_op *op, unsigned flags)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const uint64_t left = op->bytes - verbs->taken;
    const uint64_t bytes = MIN(left, verbs->max_bytes);
    if (op->kind == FERRY_OP_PUT)
        add_put(builder, op, flags, verbs->taken, bytes);
    else
        add_get(builder, op, flags, verbs->taken, bytes);
    verbs->taken = bytes < left ? verbs->taken + bytes : 0;
    return bytes == left;
}

/* A NIC reads a write's source without waiting for earlier writes, which on a link to this rank may be going
 * there. */
static bool must_drain(const struct builder *builder, const struct ferry_op *op)
{
    const struct ferry_verbs_link *verbs = builder->verbs;
    return verbs->loops_back && (op->fenced || op->kind == FERRY_OP_ADD_BEHIND) &&
           (builder->next > verbs->requests || verbs->credits < verbs->depth);
}

/* Adds one request, or ends the chain. Returns whether the op needs no more. */
static bool add_request(struct builder *builder, const struct ferry_op *op)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const bool is_behind = (op->fenced || is_flag(op)) && verbs->taken == 0;
    if (is_behind && must_drain(builder, op)) {
        builder->end = builder->next;
        return false;
    }
    if (is_behind)
        ferry_verbs_ranges_fence(&verbs->written);
    const uint32_t pending_writes = pending_writes_of(verbs, op);
    const bool waits = is_behind || pending_writes;
    if (waits && flush_ahead(builder, pending_writes))
        return false;
    const unsigned flags = waits ? fence_behind(verbs, pending_writes) : 0;
    if (is_atomic(op))
        add_atomic(builder, op, flags);
    else if (op->kind != FERRY_OP_PUT && op->kind != FERRY_OP_GET)
        add_value(builder, op, flags);
    else if (!add_part(builder, op, flags))
        return false;
    if (op->bytes >= (op->is_hop ? LONG_HOP : LONG_OP))
        builder->end = builder->next;
    return true;
}

/* ---- The chain ---- */

/* Its pieces share their keys and one range. Returns whether the last of them has been added. */
static bool add_run(struct builder *builder, const struct ferry_op *op)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    const struct ferry_verbs_key *key = ferry_own_key(op->from, verbs->nic->iface);
    const uint64_t inline_bytes = key->rkey.mem_kind == FERRY_VERBS_HOST ? builder->inline_bytes : 0;
    const struct ferry_verbs_addr own = {(uintptr_t)op->from->base, key->lkey};
    const struct ferry_verbs_addr remote = remote_addr(op->to, 0);
    const uint64_t room = (uint64_t)(builder->end - builder->next);
    const uint64_t count = op->value - verbs->taken < room ? op->value - verbs->taken : room;
    const ferry_piece *piece = op->pieces + verbs->taken;
    struct ferry_verbs_request *request = builder->next;
    struct ferry_verbs_range range = {UINT64_MAX, 0, verbs->chains_made};
    for (const ferry_piece *end = piece + count; piece < end; piece++) {
        const struct ferry_verbs_addr to = {remote.address + piece->to_offset, remote.key};
        const uint64_t bytes = piece->bytes;
        fill(request++, IBV_WR_RDMA_WRITE, bytes <= inline_bytes ? IBV_SEND_INLINE : 0,
             (struct ferry_verbs_addr){own.address + piece->from_offset, own.key}, to, bytes);
        ferry_verbs_range_cover(&range, to.address, to.address + bytes);
    }
    if (ferry_verbs_ranges_overlap(&verbs->written, range)) {
        /* A flush takes the place of the first of those requests, and the next call makes them again. */
        if (flush_ahead(builder, DATA))
            return false;
        builder->next->work.send_flags |= fence_behind(verbs, DATA);
    }
    ferry_verbs_ranges_add(&verbs->written, range);
    record_write(verbs, ferry_verbs_remote_mem_kind(op->to), remote_addr(op->to, piece[-1].to_offset), true);
    builder->next = request;
    verbs->waiting_count -= (uint32_t)count;
    verbs->taken = (verbs->taken + count) % op->value;
    return verbs->taken == 0;
}

/* Returns the last op that is whole in the chain, or NULL. */
static struct ferry_op *add_ops(struct builder *builder)
{
    struct ferry_verbs_link *verbs = builder->verbs;
    struct ferry_op *last = NULL;
    for (struct ferry_op *op = verbs->waiting.first; op && builder->next < builder->end;) {
        if (op->pieces ? !add_run(builder, op) : !add_request(builder, op))
            continue;
        verbs->waiting_count -= !op->pieces;
        last = op;
        op = op->next;
    }
    return last;
}

void ferry_verbs_make_chain(struct ferry_verbs_link *verbs, uint32_t room, struct ferry_verbs_chain *chain)
{
    struct builder builder = {verbs, verbs->requests, verbs->requests + room - verbs->reserve,
                              verbs->chains_done >= verbs->gets_end ? verbs->inline_bytes : 0};
    if (verbs->chains_done == verbs->chains_made)
        verbs->hazards = 0;
    ferry_verbs_ranges_retire(&verbs->written, verbs->chains_done);
    struct ferry_op *last = add_ops(&builder);
    if (verbs->hazards & LOCAL_GPU_WRITTEN)
        flush_local(&builder);
    if (verbs->hazards & REMOTE_GPU_WRITTEN)
        flush_remote(&builder, GPU_DATA);
    chain->requests = (uint32_t)(builder.next - verbs->requests);
    chain->ops = (struct ferry_op_queue){last ? verbs->waiting.first : NULL, last};
    if (last) {
        verbs->waiting.first = last->next;
        last->next = NULL;
    }
}
