/*
 * A block's state in a call, and how it synchronises with the island. A call starts by sending each member a
 * call header with its arguments. No member can be two headers ahead, so there are two slots for each.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_BLOCK_H
#define FERRY_COLLECTIVE_ALGORITHMS_BLOCK_H

#include "abort.h"

/* The tables are copies, because an acquire empties a GPU's cache. */
struct block_shared {
    char *scratch[FERRY_MAX_ISLAND], *flags[FERRY_MAX_ISLAND];
    char *inputs[FERRY_MAX_ISLAND], *outputs[FERRY_MAX_ISLAND];
    uint64_t factors[FERRY_MAX_ISLAND];
    struct ferry_block_counts counts;
    uint64_t abort_flag;
    bool is_symmetric; /* all members' headers have the same `placement` */
};

/* sums.cu sets it, for allreduces that sum f16, bf16 or f32 within an island. */
#ifndef ONLY_PLAIN_SUMS
#define ONLY_PLAIN_SUMS 0
#endif

#define HAS_RAILS(block) (!ONLY_PLAIN_SUMS && (block)->dev->islands > 1)

/* Each thread has its own. */
struct block {
    const struct ferry_coll_args *args;
    const struct ferry_dev_comm *dev;
    struct block_shared *shared;
    ferry_crew crew;
    uint32_t index;
    uint32_t member, members;
    uint64_t begin, end; /* its share of the call's bytes */
    struct ferry_block_counts counts;

    /* Copies of the arguments. In a kernel `kind` is a constant, and for plain sums all three are. */
    enum ferry_collective_kind kind;
    enum ferry_datatype type;
    enum ferry_reduction reduction;
};

BLOCK_FN struct block block_of(const struct ferry_coll_args *args, struct block_shared *shared,
                               ferry_crew crew, uint32_t index, enum ferry_collective_kind kind,
                               enum ferry_datatype type)
{
    const ferry_team_port *scratch = &args->dev.scratch;
    const uint64_t begin = least_of(index * args->block_bytes, args->bytes);
    const uint64_t end = least_of(begin + args->block_bytes, args->bytes);
    const struct block block = {args,
                                &args->dev,
                                shared,
                                crew,
                                index,
                                scratch->member,
                                scratch->size,
                                begin,
                                end,
                                {0, 0},
                                kind,
                                type,
                                ONLY_PLAIN_SUMS ? FERRY_SUM : (enum ferry_reduction)args->reduction};
    return block;
}

BLOCK_FN struct ferry_block_counts *kept_counts(const struct block *block)
{
    return (struct ferry_block_counts *)(block->dev->local + part_offset(block->dev->counts, block->index));
}

/* Fails if that abort flag is set. */
BLOCK_FN bool enter_after(struct block *block, const uint64_t *abort_flag)
{
    const struct ferry_coll_args *args = block->args;
    struct block_shared *shared = block->shared;
    if (block->crew.member == block->crew.size - 1) {
        struct ferry_block_counts counts;
        counts.rounds = claim_count(&kept_counts(block)->rounds);
        counts.barriers = ferry_load_sys(&kept_counts(block)->barriers);
        shared->abort_flag = ferry_load_sys(abort_flag);
        shared->counts = counts;
        shared->is_symmetric = args->placement != 0;
    }
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size) {
        char *scratch = args->dev.scratch.buffers.unicast[member];
        char *flags = args->dev.scratch.flags.unicast[member];
        char *input = args->placement ? args->team_input.spread.unicast[member] : scratch;
        char *output = args->placement ? args->team_output.spread.unicast[member] : scratch;
        shared->scratch[member] = scratch;
        shared->flags[member] = flags;
        shared->inputs[member] = input;
        shared->outputs[member] = output;
    }
    synchronise();
    block->counts = shared->counts;
    /* A rank that has failed has left its header behind, and may be using its buffers again. */
    if (RARELY(shared->abort_flag != 0))
        return handle_abort(block->dev, shared->abort_flag, FERRY_CAUSE_NONE, 0);
    return block->counts.rounds != FERRY_IN_USE ||
           fail_call(block->dev, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
}

BLOCK_FN bool enter(struct block *block)
{
    return enter_after(block, &abort_words(block->dev)->flag);
}

/* A failed block skips this, so that the calls behind it on the stream do nothing. Returns true. */
BLOCK_FN bool leave(const struct block *block)
{
    if (block->crew.member == 0) {
        ferry_store_sys(&kept_counts(block)->barriers, block->counts.barriers);
        return_count(&kept_counts(block)->rounds, block->counts.rounds);
    }
    return true;
}

/*
 * Call it before passing on data from the members' own buffers. A member that has failed may have overwritten
 * its input meanwhile, but it set the abort flag first.
 */
BLOCK_FN uint64_t abort_flag_after_reading(const struct block *block)
{
    return ferry_load_sys(&abort_words(block->dev)->flag);
}

/* ---- Call headers ---- */

/* A packet's flag. It is never 0, and comes round again after 2^31 rounds. */
BLOCK_FN uint32_t round_flag(const struct block *block)
{
    return (block->dev->first_flag + (uint32_t)block->counts.rounds) | 1U << 31;
}

/* The index of a member's header or packets in this round. */
BLOCK_FN uint32_t round_part(const struct block *block, uint32_t member)
{
    return (2 * block->index + (uint32_t)block->counts.rounds % 2) * block->members + member;
}

BLOCK_FN uint64_t own_factor(const struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    const enum ferry_datatype type = block->type;
    if (block->reduction != FERRY_PREMULTIPLIED_SUM)
        return 0;
    const uint64_t bits = args->factor_at
                              ? ferry_word_of_bytes((const char *)args->factor_at, ferry_element_bytes(type))
                              : args->factor;
    return ferry_is_narrow_float(type) ? ferry_widen(type, (uint32_t)bits) : bits;
}

BLOCK_FN bool await_header(const struct block *block, uint32_t member, struct ferry_signature signature,
                           uint64_t placement)
{
    const struct ferry_dev_comm *dev = block->dev;
    const char *from = dev->scratch.own + part_offset(dev->headers, round_part(block, member));
    uint64_t started_ns = 0;
    uint64_t words[HEADER_WORDS];
    for (uint32_t polls = 1; !load_header(from, words, round_flag(block)); polls++)
        if (!poll_again(dev, polls, &started_ns, member))
            return false;
    if (words[2] != placement)
        block->shared->is_symmetric = false;
    if (block->reduction == FERRY_PREMULTIPLIED_SUM)
        block->shared->factors[member] = words[3];
    const struct ferry_signature theirs = {words[0], words[1]};
    return check_signature(dev, FERRY_CAUSE_MEMBER, member, signature, theirs);
}

/* Some of the block's threads call it, and each gets the result for its own share of the members. */
BLOCK_FN bool exchange_headers_of(const struct block *block, ferry_crew crew,
                                  struct ferry_signature signature, uint64_t placement)
{
    const struct ferry_coll_args *args = block->args;
    const uint64_t offset = part_offset(args->dev.headers, round_part(block, block->member));
    bool ok = true;
    if (crew.member >= block->members)
        return true;
    const uint64_t words[HEADER_WORDS] = {signature.count, signature.form, placement, own_factor(block)};
    ONE_BY_ONE
    for (uint32_t member = crew.member; member < block->members; member += crew.size)
        store_header(block->shared->scratch[member] + offset, words, round_flag(block));
    ONE_BY_ONE
    for (uint32_t member = crew.member; member < block->members && ok; member += crew.size)
        ok = await_header(block, member, signature, placement);
    return ok;
}

BLOCK_FN bool exchange_headers(const struct block *block, ferry_crew crew)
{
    return exchange_headers_of(block, crew, block->args->signature, block->args->placement);
}

/* Old packets are wiped long before their flag recurs. */
BLOCK_FN void wipe_old_round(const struct block *block)
{
#ifdef __CUDACC__
    if (RARELY(round_flag(block) % (1U << 30) < 2)) {
        const struct ferry_area area = block->dev->packets;
        ferry_vector *packets =
            (ferry_vector *)(block->dev->scratch.own + part_offset(area, round_part(block, 0)));
        for (uint32_t i = threadIdx.x; i < block->members * area.part_bytes / VECTOR; i += blockDim.x)
            packets[i] = ferry_vector{};
        __threadfence_system();
        synchronise();
    }
#else
    (void)block;
#endif
}

/* Call it after all headers and packets have arrived. */
BLOCK_FN void end_round(struct block *block)
{
    wipe_old_round(block);
    block->counts.rounds++;
}

/* ---- The scratch team's barrier, with a cached count and checks of the abort flag ---- */

/* After reading the members' own buffers, a block that finds the abort flag does not arrive, so all fail. */
BLOCK_FN void arrive(struct block *block, bool has_read_buffers)
{
    const ferry_team_port *team = &block->dev->scratch;
    const ferry_spread flags = {block->shared->flags,
                                block->args->stores_by_multicast ? team->flags.multicast : 0};
    const uint64_t count = ++block->counts.barriers;
    synchronise();
    if (block->crew.member < team->size) {
        const uint64_t abort_flag = has_read_buffers ? abort_flag_after_reading(block) : 0;
        ferry_fence_before_arrival(flags);
        /* The shared word is 0. Against a constant, ptxas would wait for the load before the fence, not
         * during it. */
        const bool is_aborted = has_read_buffers && abort_flag != block->shared->abort_flag;
        ONE_BY_ONE
        for (uint32_t member = block->crew.member; member < team->size; member += block->crew.size)
            ferry_spread_arrive(flags, member, ferry_arrivals_offset(team->size, block->index, team->member),
                                count - is_aborted);
    }
}

/* Each thread gets the result for its own share of the members. */
BLOCK_FN bool await_arrivals(const struct block *block)
{
    const ferry_team_port *team = &block->dev->scratch;
    const uint64_t count = block->counts.barriers;
    const uint64_t *arrivals =
        (uint64_t *)(team->own_flags + ferry_arrivals_offset(team->size, block->index, 0));
    bool ok = true;
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < team->size && ok; member += block->crew.size) {
        uint64_t started_ns = 0;
        /* [arrival] */
        for (uint32_t polls = 1; ok && !ferry_reached(ferry_acquire_sys(&arrivals[member]), count); polls++)
            ok = poll_again(block->dev, polls, &started_ns, member);
    }
    return ok;
}

BLOCK_FN bool barrier_after(struct block *block, bool has_read_buffers)
{
    arrive(block, has_read_buffers);
    return holds_for_all(await_arrivals(block));
}

BLOCK_FN bool barrier(struct block *block)
{
    return barrier_after(block, false);
}

/* ---- Describing spans ---- */

BLOCK_FN struct arithmetic arithmetic_of(const struct block *block)
{
    const enum ferry_reduction reduction = block->reduction;
    const struct arithmetic how = {block->type, reduction,
                                   reduction == FERRY_PREMULTIPLIED_SUM ? block->shared->factors : 0,
                                   reduction == FERRY_AVERAGE ? block->dev->size : 0};
    return how;
}

BLOCK_FN struct places one_place(const char *address)
{
    const struct places places = {0, (uint64_t)address, 0, 0, 1, false, false};
    return places;
}

BLOCK_FN struct places all_members(const struct block *block, char *const *table, uint64_t offset,
                                   char *multicast)
{
    const struct places places = {table, offset, multicast, 0, block->members, true, false};
    return places;
}

BLOCK_FN void reduce_span(const struct block *block, struct places to, struct places from, uint64_t bytes)
{
#if ONLY_PLAIN_SUMS
    WITH_SUM_TYPE(block->type, sum_span<TYPE>(to, from, bytes))
#else
    const struct arithmetic how = arithmetic_of(block);
#ifdef __CUDACC__
    if (reduce_in_one_step(how, to, from, bytes))
        return;
#endif
    ferry_reduce_span(how, to, from, bytes);
#endif
}

struct slice {
    uint64_t begin, bytes;
};

BLOCK_FN struct slice slice_at(uint64_t bytes, uint64_t each, uint32_t index)
{
    const uint64_t begin = least_of(index * each, bytes);
    const struct slice slice = {begin, least_of(each, bytes - begin)};
    return slice;
}

/* One of `count` nearly equal slices of a round. They start at multiples of `grain`. */
BLOCK_FN struct slice slice_of(uint64_t bytes, uint32_t count, uint32_t index, uint32_t grain)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): there is always an owner, and an island */
    return slice_at(bytes, ((uint32_t)bytes + count * grain - 1) / (count * grain) * grain, index);
}

#endif
