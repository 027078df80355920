/*
 * A block's part in a call, and how it keeps in step with the island. Every call starts with a greeting,
 * which says what the rank was asked to do. No member can be two greetings ahead, so there are two places for
 * each.
 */
#ifndef FERRY_COLLECTIVE_BLOCK_H
#define FERRY_COLLECTIVE_BLOCK_H

#include "alarm.h"

/* The tables are copies, because an acquire empties a GPU's cache. */
struct block_shared {
    char *scratch[FERRY_MAX_ISLAND], *flags[FERRY_MAX_ISLAND];
    char *inputs[FERRY_MAX_ISLAND], *outputs[FERRY_MAX_ISLAND];
    uint64_t factors[FERRY_MAX_ISLAND];
    struct ferry_block_counts counts;
    uint64_t alarm;
    bool lie_alike; /* all members' buffers, in their teams */
};

enum { ANY_CALL = -1 };

/* Each thread has its own. */
struct block {
    const struct ferry_coll_job *job;
    const struct ferry_coll_ground *ground;
    struct block_shared *shared;
    ferry_crew crew;
    uint32_t index;
    uint32_t member, members;
    uint64_t begin, end; /* its share of the job's bytes */
    struct ferry_block_counts counts;

    /* The job's, as constants in a kernel that is only for allreduces that sum one type within an island. */
    bool is_plain_sum, has_rails;
    enum ferry_collective_kind kind;
    enum ferry_datatype type;
    enum ferry_reduction reduction;
};

/* `sum_of` is that type, or ANY_CALL. */
BLOCK_FN struct block block_of(const struct ferry_coll_job *job, struct block_shared *shared, ferry_crew crew,
                               uint32_t index, int sum_of)
{
    const bool is_plain_sum = sum_of != ANY_CALL;
    const ferry_team_port *scratch = &job->ground.scratch;
    const uint64_t begin = least_of(index * job->block_bytes, job->bytes);
    const uint64_t end = least_of(begin + job->block_bytes, job->bytes);
    const struct block block = {job,
                                &job->ground,
                                shared,
                                crew,
                                index,
                                scratch->member,
                                scratch->size,
                                begin,
                                end,
                                {0, 0},
                                is_plain_sum,
                                !is_plain_sum && job->ground.islands > 1,
                                is_plain_sum ? FERRY_ALLREDUCE : (enum ferry_collective_kind)job->kind,
                                (enum ferry_datatype)(is_plain_sum ? sum_of : job->type),
                                is_plain_sum ? FERRY_SUM : (enum ferry_reduction)job->reduction};
    return block;
}

BLOCK_FN struct ferry_block_counts *kept_counts(const struct block *block)
{
    return (struct ferry_block_counts *)(block->ground->scratch.own +
                                         part_offset(block->ground->counts, block->index));
}

BLOCK_FN bool enter(struct block *block)
{
    const struct ferry_coll_job *job = block->job;
    struct block_shared *shared = block->shared;
    if (block->crew.member == block->crew.size - 1) {
        struct ferry_block_counts counts;
        counts.rounds = claim_count(&kept_counts(block)->rounds);
        counts.barriers = ferry_far_load(&kept_counts(block)->barriers);
        shared->alarm = ferry_far_load(&own_alarm(block->ground)->raised);
        shared->counts = counts;
        shared->lie_alike = job->placement != 0;
    }
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size) {
        char *scratch = job->ground.scratch.buffers.unicast[member];
        char *flags = job->ground.scratch.flags.unicast[member];
        char *input = job->placement ? job->team_input.spread.unicast[member] : scratch;
        char *output = job->placement ? job->team_output.spread.unicast[member] : scratch;
        shared->scratch[member] = scratch;
        shared->flags[member] = flags;
        shared->inputs[member] = input;
        shared->outputs[member] = output;
    }
    synchronise();
    block->counts = shared->counts;
    /* A rank that has given up has left its greeting, and may be using its buffers again. */
    if (RARELY(shared->alarm != 0))
        return heed_alarm(block->ground, shared->alarm, FERRY_CAUSE_NONE, 0);
    return block->counts.rounds != FERRY_IN_USE ||
           give_up(block->ground, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
}

/* Not after a failure, so that the calls behind it on the stream do nothing. Returns true. */
BLOCK_FN bool leave(const struct block *block)
{
    if (block->crew.member == 0) {
        ferry_far_store(&kept_counts(block)->barriers, block->counts.barriers);
        return_count(&kept_counts(block)->rounds, block->counts.rounds);
    }
    return true;
}

/*
 * For the block's threads that pass on what it has read from the members' own buffers. A member that has
 * given up may have overwritten its input meanwhile, but it raised the alarm first.
 */
BLOCK_FN uint64_t alarm_after_reading(const struct block *block)
{
    return ferry_far_load(&own_alarm(block->ground)->raised);
}

/* ---- Greetings ---- */

/* A packet's flag. It is never 0, and comes round again after 2^31 rounds. */
BLOCK_FN uint32_t round_flag(const struct block *block)
{
    return (block->ground->first_flag + (uint32_t)block->counts.rounds) | 1U << 31;
}

/* Of a member's greeting or packets in this round. */
BLOCK_FN uint32_t round_part(const struct block *block, uint32_t member)
{
    return (2 * block->index + (uint32_t)block->counts.rounds % 2) * block->members + member;
}

BLOCK_FN uint64_t own_factor(const struct block *block)
{
    const struct ferry_coll_job *job = block->job;
    const enum ferry_datatype type = block->type;
    if (block->reduction != FERRY_PREMULTIPLIED_SUM)
        return 0;
    const uint64_t bits = job->factor_at
                              ? ferry_word_of_bytes((const char *)job->factor_at, ferry_element_bytes(type))
                              : job->factor;
    return ferry_is_narrow_float(type) ? ferry_widen(type, (uint32_t)bits) : bits;
}

BLOCK_FN bool hear_greeting(const struct block *block, uint32_t member)
{
    const struct ferry_coll_ground *ground = block->ground;
    const char *from = ground->scratch.own + part_offset(ground->greetings, round_part(block, member));
    uint64_t started_ns = 0;
    uint64_t words[GREETING_WORDS];
    for (uint32_t looks = 1; !load_greeting(from, words, round_flag(block)); looks++)
        if (!keeps_waiting(ground, looks, &started_ns, member))
            return false;
    if (words[2] != block->job->placement)
        block->shared->lie_alike = false;
    if (block->reduction == FERRY_PREMULTIPLIED_SUM)
        block->shared->factors[member] = words[3];
    const struct ferry_signature theirs = {words[0], words[1]};
    return check_signature(ground, FERRY_CAUSE_MEMBER, member, block->job->signature, theirs);
}

/* By some of the block's threads, each of which gets the error of its own share. */
BLOCK_FN bool greet(const struct block *block, ferry_crew greeters)
{
    const struct ferry_coll_job *job = block->job;
    const uint64_t offset = part_offset(job->ground.greetings, round_part(block, block->member));
    bool is_well = true;
    if (greeters.member >= block->members)
        return true;
    const uint64_t words[GREETING_WORDS] = {job->signature.count, job->signature.form, job->placement,
                                            own_factor(block)};
    ONE_BY_ONE
    for (uint32_t member = greeters.member; member < block->members; member += greeters.size)
        store_greeting(block->shared->scratch[member] + offset, words, round_flag(block));
    ONE_BY_ONE
    for (uint32_t member = greeters.member; member < block->members && is_well; member += greeters.size)
        is_well = hear_greeting(block, member);
    return is_well;
}

/* Once the block has heard all greetings and packets. Old ones are wiped long before their flag returns. */
BLOCK_FN void end_round(struct block *block)
{
#ifdef __CUDACC__
    if (RARELY(round_flag(block) % (1U << 30) < 2)) {
        const struct ferry_area area = block->ground->packets;
        ferry_vector *packets =
            (ferry_vector *)(block->ground->scratch.own + part_offset(area, round_part(block, 0)));
        for (uint32_t i = threadIdx.x; i < block->members * area.part_bytes / VECTOR; i += blockDim.x)
            packets[i] = ferry_vector{};
        __threadfence_system();
        synchronise();
    }
#endif
    block->counts.rounds++;
}

/* ---- The scratch team's barrier, with the count at hand and the alarms in mind ---- */

/* If it has read the members' own buffers, a block that finds an alarm does not arrive, so all of them fail.
 */
BLOCK_FN bool meet_after(struct block *block, bool has_read_buffers)
{
    const ferry_team_port *team = &block->ground->scratch;
    const ferry_spread flags = {block->shared->flags,
                                block->job->stores_by_multicast ? team->flags.multicast : 0};
    const uint64_t count = ++block->counts.barriers;
    const uint64_t *arrivals =
        (uint64_t *)(team->own_flags + ferry_arrivals_offset(team->size, block->index, 0));
    bool is_well = true;
    synchronise();
    if (block->crew.member < team->size) {
        const uint64_t alarm = has_read_buffers ? alarm_after_reading(block) : 0;
        ferry_fence_before_arrival(flags);
        /* The shared word is 0. Against a constant, ptxas would wait for the load before the fence, not
         * during it. */
        const bool is_alarmed = has_read_buffers && alarm != block->shared->alarm;
        ONE_BY_ONE
        for (uint32_t member = block->crew.member; member < team->size; member += block->crew.size)
            ferry_spread_arrive(flags, member, ferry_arrivals_offset(team->size, block->index, team->member),
                                count - is_alarmed);
    }
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < team->size && is_well; member += block->crew.size) {
        uint64_t started_ns = 0;
        /* [arrival] */
        for (uint32_t looks = 1; is_well && !ferry_reached(ferry_far_acquire(&arrivals[member]), count);
             looks++)
            is_well = keeps_waiting(block->ground, looks, &started_ns, member);
    }
    return holds_for_all(is_well);
}

BLOCK_FN bool meet(struct block *block)
{
    return meet_after(block, false);
}

/* ---- Describing spans ---- */

BLOCK_FN struct arithmetic arithmetic_of(const struct block *block)
{
    const enum ferry_reduction reduction = block->reduction;
    const struct arithmetic how = {block->type, reduction,
                                   reduction == FERRY_PREMULTIPLIED_SUM ? block->shared->factors : 0,
                                   reduction == FERRY_AVERAGE ? block->ground->size : 0};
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
#ifdef __CUDACC__
    if (block->is_plain_sum) {
        WITH_SUM_TYPE(block->type, sum_span<TYPE>(to, from, bytes))
        return;
    }
#endif
    ferry_reduce_span(arithmetic_of(block), to, from, bytes);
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
