/* Planning the hierarchical algorithm: who holds the pieces, and how long they are. See algorithms/pieces.h.
 */
#include "collective/plan/steps.h"

enum {
    VECTOR_BYTES = sizeof(ferry_vector),
    BLOCK_BYTES = 128 << 10, /* a call takes one block for each so many bytes */
    /* Relaying costs a second hop. It pays once it spares each of the root island's rails this much. */
    LEAST_SAVED_BY_RELAYING = 64 << 10,
};

static bool has_parts(const struct ferry_coll_args *args)
{
    return args->kind == FERRY_REDUCE_SCATTER || args->kind == FERRY_ALLGATHER;
}

/* In a relayed call, the islands other than the root's hold the pieces, so the root's moves each byte once.
 */
static void choose_holders(const ferry_coll *coll, struct ferry_coll_args *args)
{
    struct ferry_piece_shape *shape = &args->pieces;
    const uint32_t islands = coll->dev.islands;
    const bool has_root = args->kind == FERRY_REDUCE || args->kind == FERRY_BROADCAST;
    shape->root_island = coll->coords[args->root].island;
    shape->root_member = coll->coords[args->root].member;
    shape->is_relayed = has_root && args->bytes / coll->dev.owners * (islands - 2) >= LEAST_SAVED_BY_RELAYING;
    shape->holders = !has_root ? islands : shape->is_relayed ? islands - 1 : 1;
    shape->sends_partials = args->kind <= FERRY_REDUCE_SCATTER || shape->is_relayed;
    shape->sends_results =
        args->kind == FERRY_ALLREDUCE || args->kind > FERRY_REDUCE_SCATTER || shape->is_relayed;
}

/* Lays out a round whose pieces, or parts, have `bytes`. Returns whether it fits in the slots and buffers. */
static bool lay_out_round(const ferry_coll *coll, struct ferry_coll_args *args, uint64_t bytes)
{
    struct ferry_piece_shape *shape = &args->pieces;
    const struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t share = ferry_round_up(ferry_divide_up(bytes, dev->owners), VECTOR_BYTES);
    const uint64_t longest = bytes + (has_parts(args) ? (coll->largest_island - dev->owners) * share : 0);
    const uint64_t partial = shape->sends_partials ? longest * shape->widening : 0;
    const uint64_t staged = bytes * (has_parts(args) ? dev->size : dev->owners * shape->holders);
    args->round_bytes = has_parts(args) ? bytes : staged;
    shape->bytes = (uint32_t)bytes;
    shape->share_bytes = (uint32_t)share;
    shape->result_at = (uint32_t)partial;
    shape->message_bytes = (uint32_t)(partial + longest);
    shape->kept_at = (uint32_t)staged;
    return FERRY_SIGNATURE_BYTES + partial + (shape->sends_results ? longest : 0) <=
               dev->rail_slots.part_bytes &&
           staged + FERRY_KEPT_PIECES * (partial + longest) <= 2 * (uint64_t)dev->scratch_bufs.part_bytes;
}

/* Returns 0 if not even a vector fits. */
static uint64_t longest_piece(const ferry_coll *coll, struct ferry_coll_args *args)
{
    uint64_t bytes = 0;
    for (uint64_t more = 1 << 20; more >= VECTOR_BYTES; more /= 2)
        bytes += lay_out_round(coll, args, bytes + more) ? more : 0;
    return bytes;
}

/*
 * Fills in `pieces` and `round_bytes`, once the call has been divided among its blocks. It returns false only
 * for a reduce-scatter or an allgather, if a slot lacks room for a vector of every member without a rail.
 */
static bool plan_pieces(const ferry_coll *coll, struct ferry_coll_args *args)
{
    if (args->bytes == 0)
        return true;
    choose_holders(coll, args);
    args->pieces.widening = args->widens ? (uint32_t)sizeof(float) / ferry_element_bytes(args->type) : 1;
    const uint64_t longest = longest_piece(coll, args);
    if (longest == 0)
        return false;
    /* The rounds are equal, so that a short last one does not load some rails more than others. */
    const uint64_t grain = longest >= 8 * FERRY_LINE_BYTES ? FERRY_LINE_BYTES : VECTOR_BYTES;
    const uint64_t pieces = has_parts(args) ? 1 : (uint64_t)coll->dev.owners * args->pieces.holders;
    const uint64_t rounds = ferry_divide_up(args->block_bytes, pieces * (longest / grain * grain));
    lay_out_round(coll, args, ferry_round_up(ferry_divide_up(args->block_bytes, rounds * pieces), grain));
    return true;
}

/* A partial needs no more bits if it is one of the inputs. */
bool ferry_plan_widens(const ferry_coll *coll, const struct ferry_coll_args *args)
{
    return ferry_kind_reduces(args->kind) && ferry_is_narrow_float(args->type) &&
           args->reduction != FERRY_MIN && args->reduction != FERRY_MAX &&
           (coll->largest_island > 1 || args->reduction == FERRY_PREMULTIPLIED_SUM);
}

void ferry_hierarchical_shape(const ferry_coll *coll, uint32_t most_blocks, struct ferry_plan *plan)
{
    struct ferry_coll_args *args = &plan->args;
    const bool is_by_rank = ferry_kind_scatters(args->kind) || ferry_kind_gathers(args->kind);
    /* These have nothing to save by the rails, since no byte goes to two ranks. */
    plan->copies_by_p2p = args->bytes > 0 && (args->kind == FERRY_ALLTOALL || args->kind == FERRY_GATHER ||
                                              args->kind == FERRY_SCATTER);
    args->bytes = plan->copies_by_p2p ? 0 : args->bytes;
    args->widens = ferry_plan_widens(coll, args);
    args->reduces_by_multicast &= !args->widens;
    args->outgrows_cache = ferry_outgrows_cache(coll, plan);
    ferry_divide_among_blocks(plan, MAX(BLOCK_BYTES / (is_by_rank ? coll->dev.size : 1), FERRY_WARP_BYTES),
                              most_blocks, FERRY_LINE_BYTES);
    plan->threads = FERRY_COLL_THREADS;
    plan->goes_by_roots = !plan_pieces(coll, args);
    if (plan->goes_by_roots) {
        args->bytes = 0;
        args->pieces = (struct ferry_piece_shape){0};
    }
}
