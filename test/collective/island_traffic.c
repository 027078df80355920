/*
 * Counts the bytes that cross each rank's link within an island, and runs the multicast algorithms on CPU
 * ranks. The linker sends the library's calls of the span functions here. Every copy and reduction of data is
 * such a call, so the counts are those of the real accesses.
 */
#include <ferry/team_extension.h>

#include <stdio.h>
#include <string.h>

#include "collective/algorithms/platform.h"
#include "test/collective/sweeps.h"

enum { MIB = 1 << 20, MOST_TEAMS = 4 };

struct traffic {
    uint64_t sent[MOST_RANKS], received[MOST_RANKS]; /* by member, through this rank's accesses */
    uint64_t multicast_stores, multicast_loads;
};

enum teams { NO_TEAM, SCRATCH_ONLY, ALL_TEAMS };

/* Ranks may be threads. */
static _Thread_local struct {
    enum teams with_multicast;
    ferry_team_port teams[MOST_TEAMS]; /* with their extensions in `bytes` */
    size_t team_count;
    struct traffic traffic;
} island;

/* ---- A switch in software. A team's multicast address is that of its table of members. ---- */

WRAPPER(ferry_team_port, ferry_team_port_of, const ferry_team *team)
{
    ferry_team_port port = __real_ferry_team_port_of(team);
    const ferry_extension extension = ferry_team_extension(team);
    size_t index = 0;
    if (island.with_multicast == ALL_TEAMS || (island.with_multicast == SCRATCH_ONLY && extension.bytes > 0))
        port.buffers.multicast = (char *)port.buffers.unicast;
    while (index < island.team_count && island.teams[index].id != port.id)
        index++;
    CHECK(index < MOST_TEAMS);
    island.team_count += index == island.team_count;
    island.teams[index] = port;
    island.teams[index].bytes = extension.bytes > 0 ? extension.offset + extension.bytes : port.bytes;
    return port;
}

/* Replaces the algorithm's own table, so that a wrong team or offset gives a wrong result. */
static struct places through_switch(struct places places)
{
    places.table = (char *const *)places.multicast;
    CHECK(places.has_table && places.count == island.teams[0].size);
    CHECK((uintptr_t)place_at(&places, 0) % sizeof(ferry_vector) == 0);
    return places;
}

/* The switch's instructions, as the manual lists them for Hopper. */
static bool switch_can(const struct arithmetic *how)
{
    const bool is_word = how->type >= FERRY_I32 && how->type <= FERRY_U64;
    const bool is_half = how->type == FERRY_F16 || how->type == FERRY_BF16;
    const bool is_wide_float = how->type == FERRY_F32 || how->type == FERRY_F64;
    switch (how->reduction) {
    case FERRY_SUM:
        return is_word || is_half || is_wide_float;
    case FERRY_MIN:
    case FERRY_MAX:
        return is_word || is_half;
    default:
        return how->reduction == FERRY_AVERAGE && is_wide_float;
    }
}

/* ---- Counting ---- */

static uint32_t own_member(void)
{
    return island.teams[0].member;
}

/* Memory in no team is this rank's own. */
static uint32_t member_with(const char *address)
{
    for (const ferry_team_port *team = island.teams; team < island.teams + island.team_count; team++)
        for (uint32_t member = 0; member < team->size; member++)
            if ((uintptr_t)address - (uintptr_t)team->buffers.unicast[member] < team->bytes)
                return member;
    return own_member();
}

static void count_crossing(uint32_t from, uint32_t to, uint64_t bytes)
{
    island.traffic.sent[from] += from != to ? bytes : 0;
    island.traffic.received[to] += from != to ? bytes : 0;
}

/* A multicast access goes through the switch for every member, this rank included. */
static struct places count_stores(struct places to, uint64_t bytes)
{
    if (!to.multicast) {
        for (uint32_t i = 0; i < to.count; i++)
            count_crossing(own_member(), member_with(place_at(&to, i)), bytes);
        return to;
    }
    island.traffic.multicast_stores += bytes;
    island.traffic.sent[own_member()] += bytes;
    for (uint32_t member = 0; member < to.count; member++)
        island.traffic.received[member] += bytes;
    return through_switch(to);
}

static struct places count_loads(const struct arithmetic *how, struct places from, uint64_t bytes)
{
    if (!from.multicast || !switch_can(how)) {
        for (uint32_t i = 0; i < from.count; i++)
            count_crossing(member_with(place_at(&from, i)), own_member(), bytes);
        return from;
    }
    island.traffic.multicast_loads += bytes;
    island.traffic.received[own_member()] += bytes;
    for (uint32_t member = 0; member < from.count; member++)
        island.traffic.sent[member] += bytes;
    return through_switch(from);
}

WRAPPER(void, ferry_copy_span, char *to, const char *from, uint64_t bytes)
{
    count_crossing(member_with(from), own_member(), bytes);
    count_crossing(own_member(), member_with(to), bytes);
    __real_ferry_copy_span(to, from, bytes);
}

WRAPPER(void, ferry_copy_to_all, struct places to, const char *from, uint64_t bytes)
{
    CHECK(member_with(from) == own_member());
    __real_ferry_copy_to_all(count_stores(to, bytes), from, bytes);
}

WRAPPER(void, ferry_reduce_span, struct arithmetic how, struct places to, struct places from, uint64_t bytes)
{
    if (bytes > 0)
        __real_ferry_reduce_span(how, count_stores(to, bytes), count_loads(&how, from, bytes), bytes);
}

/* Collective. Makes the call, checks its result, and adds up all ranks' counts, by rank. */
static struct traffic traffic_of(struct fixture *fixture, struct test_call test)
{
    struct traffic all[MOST_RANKS], sum = {.multicast_loads = 0};
    island.traffic = sum;
    run_and_check(fixture, test);
    CHECK_OK(ferry_allgather(fixture->rank->comm, &island.traffic, all, sizeof(*all)));
    for (const struct traffic *each = all; each < all + fixture->rank->size; each++) {
        const int first = (int)(each - all) / fixture->island_size * fixture->island_size;
        for (int member = 0; first + member < fixture->rank->size; member++) {
            sum.sent[first + member] += each->sent[member];
            sum.received[first + member] += each->received[member];
        }
        sum.multicast_loads += each->multicast_loads;
        sum.multicast_stores += each->multicast_stores;
    }
    return sum;
}

/* ---- The least that the busiest rank can send, and receive ---- */

struct least {
    uint64_t sent, received;
};

/* `total` is the size of the larger buffer. With a switch, a rank's own part goes through it too. */
static struct least least_traffic(enum ferry_collective_kind kind, uint64_t total, uint64_t ranks,
                                  bool has_switch)
{
    const uint64_t part = total / ranks, others = total - part;
    switch (kind) {
    case FERRY_ALLREDUCE:
        return has_switch ? (struct least){total + part, total + part}
                          : (struct least){2 * others, 2 * others};
    case FERRY_REDUCE:
    case FERRY_BROADCAST:
        return (struct least){total, total};
    case FERRY_REDUCE_SCATTER:
        return has_switch ? (struct least){total, part} : (struct least){others, others};
    case FERRY_ALLGATHER:
        return has_switch ? (struct least){part, total} : (struct least){others, others};
    case FERRY_GATHER:
        return (struct least){part, others};
    case FERRY_SCATTER:
        return (struct least){others, part};
    default:
        return (struct least){others, others};
    }
}

/* Less than the least would mean that some accesses were not counted. */
static void expect_near(struct fixture *fixture, const struct test_call *test, const char *what,
                        const uint64_t *by_member, uint64_t least)
{
    uint64_t most = 0;
    for (int member = 0; member < fixture->rank->size; member++)
        most = by_member[member] > most ? by_member[member] : most;
    if (most < least || 100 * most > 115 * least)
        report_mismatch(fixture,
                        "kind %d, reduction %d, count %zu, place %d: the busiest rank %s %.3f of the least",
                        (int)test->kind, (int)test->reduction, test->count, (int)test->input, what,
                        (double)most / (double)least);
}

static void check_call(struct fixture *fixture, struct test_call test, uint64_t total, bool has_switch)
{
    const uint64_t ranks = (uint64_t)fixture->rank->size;
    const bool has_parts = test.kind > FERRY_REDUCE && test.kind != FERRY_BROADCAST;
    test.type = FERRY_F32;
    test.count = total / sizeof(float) / (has_parts ? ranks : 1);
    test.root = (int)(fixture->seeds % ranks);
    test.output = test.input;
    const struct traffic traffic = traffic_of(fixture, test);
    const struct least least = least_traffic(test.kind, total, ranks, has_switch);
    expect_near(fixture, &test, "sends", traffic.sent, least.sent);
    /* The root of so short a reduce reads all inputs, which saves a barrier. */
    if (test.kind != FERRY_REDUCE || has_switch || ranks * total > 4 * MIB)
        expect_near(fixture, &test, "receives", traffic.received, least.received);
    if (test.kind == FERRY_BROADCAST || test.kind == FERRY_ALLGATHER)
        CHECK_EQUAL(traffic.multicast_stores, has_switch ? total : 0);
    if (test.kind <= FERRY_REDUCE_SCATTER)
        CHECK_EQUAL(traffic.multicast_loads, has_switch ? total : 0);
}

static struct fixture open_islands(const struct rank *rank, enum teams with_multicast, int island_size)
{
    memset(&island, 0, sizeof(island));
    island.with_multicast = with_multicast;
    return fixture_open(rank, (struct setup){.island_size = island_size});
}

static struct fixture open_island(const struct rank *rank, enum teams with_multicast)
{
    return open_islands(rank, with_multicast, 0);
}

/* The longer calls take several rounds, of which the last is short. */
static void check_every_kind(const struct rank *rank, bool has_switch)
{
    static const uint64_t totals[] = {MIB, 9 * MIB / 4 + 4096};
    struct fixture fixture = open_island(rank, has_switch ? ALL_TEAMS : NO_TEAM);
    for (size_t turn = 0; turn < 2 * COUNT_OF(totals); turn++)
        for (enum ferry_collective_kind kind = 0; kind < FERRY_BARRIER; kind++)
            check_call(&fixture,
                       (struct test_call){
                           .kind = kind, .input = turn % 2 ? IN_PLAIN : IN_TEAM, .in_place = turn % 3 == 0},
                       totals[turn / 2], has_switch);
    fixture_close(&fixture);
}

TEST_RANKS(four_ranks_send_little_more_than_they_must, 4)
{
    check_every_kind(rank, false);
}

TEST_RANKS(eight_ranks_send_little_more_than_they_must, 8)
{
    check_every_kind(rank, false);
}

TEST_RANKS(with_multicast_the_switch_copies_and_reduces, 4)
{
    check_every_kind(rank, true);
}

TEST_RANKS(a_reduce_spares_its_root_whether_or_not_the_switch_can_help, 3)
{
    struct fixture fixture = open_island(rank, ALL_TEAMS);
    for (size_t turn = 0; turn < 2 * (size_t)REDUCTIONS; turn++) {
        const struct test_call test = {.kind = FERRY_REDUCE,
                                       .reduction = (enum ferry_reduction)(turn / 2),
                                       .input = turn % 2 ? IN_PLAIN : IN_TEAM};
        check_call(&fixture, test, 3 * MIB / 2,
                   test.reduction == FERRY_SUM || test.reduction == FERRY_AVERAGE);
    }
    check_call(&fixture, (struct test_call){.kind = FERRY_REDUCE, .is_reproducible = true}, 3 * MIB / 2,
               false);
    fixture_close(&fixture);
}

TEST_RANKS(team_buffers_without_multicast_go_by_slices, 3)
{
    struct fixture fixture = open_island(rank, SCRATCH_ONLY);
    check_call(&fixture, (struct test_call){.kind = FERRY_REDUCE}, 3 * MIB / 2, false);
    check_call(&fixture, (struct test_call){.kind = FERRY_BROADCAST}, 3 * MIB / 2, false);
    check_call(&fixture, (struct test_call){.kind = FERRY_ALLGATHER}, 3 * MIB / 2, false);
    fixture_close(&fixture);
}

TEST_RANKS(with_multicast_every_call_matches_the_reference, 3)
{
    struct fixture fixture = open_island(rank, ALL_TEAMS);
    sweep_layouts(&fixture);
    sweep_other_collectives(&fixture);
    CHECK(island.traffic.multicast_stores > 0 && island.traffic.multicast_loads > 0);
    fixture_close(&fixture);
}

/* ---- With several islands. traffic.c counts what crosses between them. ---- */

TEST_RANKS(the_hierarchical_algorithm_sends_no_more_within_an_island_than_one_island_does, 8)
{
    for (uint64_t members = 2; members <= 4; members *= 2) {
        struct fixture fixture = open_islands(rank, NO_TEAM, (int)members);
        for (enum ferry_collective_kind kind = 0; kind <= FERRY_ALLGATHER; kind++) {
            const bool has_parts = kind == FERRY_REDUCE_SCATTER || kind == FERRY_ALLGATHER;
            const struct test_call test = {.kind = kind,
                                           .type = FERRY_F32,
                                           .count = MIB / sizeof(float) / (has_parts ? 8 : 1),
                                           .root = 5,
                                           .input = members == 2 ? IN_TEAM : IN_PLAIN,
                                           .output = members == 2 ? IN_TEAM : IN_PLAIN};
            const struct traffic traffic = traffic_of(&fixture, test);
            expect_near(&fixture, &test, "sends", traffic.sent,
                        least_traffic(kind, MIB, members, false).sent);
        }
        fixture_close(&fixture);
    }
}

TEST_RANKS(uneven_islands_with_multicast_match_the_reference, 7)
{
    struct fixture fixture = open_islands(rank, ALL_TEAMS, 4);
    struct batch batch = {.fixture = &fixture};
    for (size_t turn = 0; turn < (size_t)LAYOUTS * (FERRY_ALLGATHER + 1); turn++) {
        const struct test_call test = {.kind = (enum ferry_collective_kind)(turn / LAYOUTS),
                                       .type = turn % 3 ? FERRY_F32 : FERRY_BF16,
                                       .reduction = turn % 4 ? FERRY_SUM : FERRY_MAX,
                                       .algorithm = turn < LAYOUTS ? FERRY_ALGORITHM_HIERARCHICAL : 0,
                                       .count = turn % 2 ? 1000 : 1003,
                                       .root = (int)(turn % 7)};
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
    /* Rank 3 has no rail. */
    CHECK(rank->id == 3 || (island.traffic.multicast_stores > 0 && island.traffic.multicast_loads > 0));
    fixture_close(&fixture);
}
