/*
 * Checks teams and multicast. The ranks synchronise after each stage, which keeps set-up and freeing, which
 * can wait for kernels, away from the times when any rank has a kernel running.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/team.h>

#include "harness/launch.h"
#include "tools/check/check.h"
#include "tools/check/team_kernel.h"

enum { GPU_WORKERS = 256 };

/* A rank's result, for rank 0 to print. */
struct team_result {
    char failure[TEXT_BYTES];
    bool is_first, is_mapped, has_multicast, channel_multicasts;
    int size;
    char reason[400];
};

/* In host memory that kernels reach. */
struct host_buffers {
    unsigned char source[PART_BYTES];
    int statuses[GPU_WORKERS];
    ferry_port members[MOST_FOR_ALL_PAIRS];
};

struct team_test {
    const struct check *check;
    ferry_comm *comm;
    int ranks[MOST_FOR_ALL_PAIRS], size;
    bool on_gpu;
    ferry_team *team;
    ferry_team_info info;
    ferry_channel *channel;
    struct host_buffers *host;
    ferry_region *source;
    struct team_result result;
};

static bool must(struct team_test *test, int status, const char *doing)
{
    if (status != FERRY_OK && !test->result.failure[0])
        snprintf(test->result.failure, TEXT_BYTES, "%s: %s", doing, ferry_last_error());
    return status == FERRY_OK;
}

static uint32_t input_of(int member, size_t index)
{
    return (uint32_t)((index + 1) * 2654435761U * (size_t)(member + 1) >> 7);
}

static unsigned char part_byte(int member, size_t index)
{
    return (unsigned char)(input_of(member, index) % 255 + 1);
}

/* Runs of neighbouring ranks, since each member has a connection to every other. */
static void choose_members(struct team_test *test)
{
    const struct check *check = test->check;
    const int first = check->rank / MOST_FOR_ALL_PAIRS * MOST_FOR_ALL_PAIRS;
    test->on_gpu = true;
    for (int rank = first; rank < check->size && test->size < MOST_FOR_ALL_PAIRS; rank++) {
        test->ranks[test->size++] = rank;
        test->on_gpu &= check->ranks[rank].gpu >= 0;
    }
}

static void write_inputs(struct team_test *test)
{
    uint32_t *inputs = harness_alloc(1, AREA_BYTES);
    for (size_t i = 0; i < AREA_BYTES / sizeof(*inputs); i++)
        inputs[i] = input_of(test->info.member, i);
    harness_copy(test->on_gpu, test->info.buffer, inputs, AREA_BYTES);
    free(inputs);
    for (size_t i = 0; i < PART_BYTES; i++)
        test->host->source[i] = part_byte(test->info.member, i);
}

static void set_up(struct team_test *test)
{
    const enum ferry_side side = test->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const ferry_team_options members = {test->ranks, test->size, side, NULL};
    const ferry_channel_options sides = {.poster = side, .waiter = side};
    const size_t bytes = AREAS_BYTES + (size_t)test->size * PART_BYTES;
    void *host = NULL;
    if (!must(test, ferry_team_create(test->comm, bytes, &members, &test->team), "making a team") ||
        !must(test, ferry_team_query(test->team, &test->info), "making a team") ||
        !must(test, ferry_alloc(test->comm, FERRY_MEMORY_HOST, sizeof(struct host_buffers), &host),
              "allocating"))
        return;
    test->host = host;
    if (!must(test, ferry_region_register(test->comm, host, PART_BYTES, &test->source), "registering") ||
        !must(test, ferry_team_channel_open(test->team, &sides, &test->channel), "opening its channel"))
        return;
    write_inputs(test);
    for (int member = 0; member < test->size; member++)
        test->host->members[member] = ferry_channel_port(ferry_team_channel_member(test->channel, member));
    test->result = (struct team_result){.is_first = test->info.member == 0,
                                        .is_mapped = test->info.is_mapped,
                                        .has_multicast = test->info.multicast != NULL,
                                        .channel_multicasts =
                                            strcmp(ferry_channel_transport(test->channel), "multicast") == 0,
                                        .size = test->size};
    memcpy(test->result.reason, test->info.reason, sizeof(test->result.reason));
}

static void check_statuses(struct team_test *test, unsigned workers, const char *doing)
{
    for (unsigned id = 0; id < workers && !test->result.failure[0]; id++)
        if (test->host->statuses[id] != FERRY_OK)
            snprintf(test->result.failure, TEXT_BYTES, "%s: %s: %s", doing,
                     ferry_status_name(test->host->statuses[id]),
                     ferry_channel_status(test->channel) != FERRY_OK ? ferry_last_error() : "in a kernel");
}

static void compare(struct team_test *test, size_t offset, const void *wanted, size_t bytes,
                    const char *doing)
{
    unsigned char *found = harness_alloc(1, bytes);
    size_t right = 0;
    harness_copy(test->on_gpu, found, (char *)test->info.buffer + offset, bytes);
    while (right < bytes && found[right] == ((const unsigned char *)wanted)[right])
        right++;
    if (right < bytes && !test->result.failure[0])
        snprintf(test->result.failure, TEXT_BYTES, "%s: byte %zu of %zu is wrong", doing, right, bytes);
    free(found);
}

static void use_channel(struct team_test *test)
{
    struct swap_parts_arguments in = {.to_all = ferry_channel_port(test->channel),
                                      .members = test->host->members,
                                      .size = (unsigned)test->size,
                                      .buffers = ferry_team_ref(test->team),
                                      .source = ferry_region_ref(test->source),
                                      .offset = AREAS_BYTES + (uint64_t)test->info.member * PART_BYTES,
                                      .status = test->host->statuses};
    memcpy(&in.last_bytes, test->host->source + PART_BYTES - INLINE_BYTES, INLINE_BYTES);
    launch_run(&swap_parts_kernel, (struct shape){test->on_gpu, 1, 1}, &in);
    check_statuses(test, 1, "the team's channel");
    const size_t bytes = (size_t)test->size * PART_BYTES;
    unsigned char *parts = harness_alloc(1, bytes);
    for (size_t i = 0; i < bytes; i++)
        parts[i] = part_byte((int)(i / PART_BYTES), i % PART_BYTES);
    compare(test, AREAS_BYTES, parts, bytes, "puts on the team's channel");
    free(parts);
}

static void use_kernel_calls(struct team_test *test)
{
    const struct shape shape = {test->on_gpu, 1, test->on_gpu ? GPU_WORKERS : 1};
    const struct reduce_areas_arguments in = {ferry_team_port_of(test->team), test->host->statuses};
    if (!test->info.is_mapped)
        return;
    launch_run(&reduce_areas_kernel, shape, &in);
    check_statuses(test, shape.threads, "the kernel calls");
    uint32_t *sums = harness_alloc(1, AREA_BYTES);
    for (size_t i = 0; i < AREA_BYTES / sizeof(*sums); i++)
        for (int member = 0; member < test->size; member++)
            sums[i] += input_of(member, i);
    compare(test, AREA_BYTES, sums, AREA_BYTES, "load-reduce and store");
    compare(test, 2 * (size_t)AREA_BYTES, sums, AREA_BYTES, "reduce");
    free(sums);
}

/* Collective. */
static bool all_have_passed(struct team_test *test)
{
    const struct check *check = test->check;
    const bool has_failed = test->result.failure[0] != '\0';
    bool *failures = harness_alloc((size_t)check->size, sizeof(*failures));
    bool passed = must(test, ferry_allgather(check->control, &has_failed, failures, sizeof(has_failed)),
                       "waiting for the others");
    for (int rank = 0; rank < check->size; rank++)
        passed &= !failures[rank];
    free(failures);
    return passed;
}

static void print_team(int first, const struct team_result *team)
{
    printf("  ranks %d to %d: channel by %s, kernel calls %s%s%s\n", first, first + team->size - 1,
           team->channel_multicasts ? "multicast" : "fan-out",
           team->has_multicast ? "by multicast"
           : team->is_mapped   ? "by loops"
                               : "not usable",
           team->reason[0] ? ", because: " : "", team->reason);
}

static bool print_result(const struct check *check, const struct team_result *all)
{
    int failures = 0, teams = 0, real = 0;
    for (int rank = 0; rank < check->size; rank++) {
        failures += all[rank].failure[0] != '\0';
        teams += all[rank].is_first;
        real += all[rank].is_first && all[rank].has_multicast;
    }
    if (failures > 0)
        printf("multicast: FAILED: on %d of %d ranks\n", failures, check->size);
    else
        printf("multicast: passed: %s\n", real == teams ? "by NVLink multicast"
                                          : real > 0    ? "in part by NVLink multicast"
                                                     : "by fan-out only, and NVLink multicast was not used");
    for (int rank = 0, shown = 0; rank < check->size; rank++) {
        if (all[rank].is_first)
            print_team(rank, &all[rank]);
        if (all[rank].failure[0] && shown++ < MOST_FAILURES)
            printf("  rank %d: %s\n", rank, all[rank].failure);
    }
    return failures == 0;
}

static bool report(const struct check *check, const struct team_result *own)
{
    if (check->rank != 0)
        return ferry_send(check->control, 0, TAG_REPORT, own, sizeof(*own)) == FERRY_OK;
    struct team_result *all = harness_alloc((size_t)check->size, sizeof(*all));
    all[0] = *own;
    for (int rank = 1; rank < check->size; rank++)
        if (ferry_recv(check->control, rank, TAG_REPORT, &all[rank], sizeof(*all), NULL) != FERRY_OK)
            snprintf(all[rank].failure, TEXT_BYTES, "did not report: %s", ferry_last_error());
    const bool passed = print_result(check, all);
    free(all);
    return passed;
}

bool check_teams(const struct check *check, int status, ferry_comm *comm)
{
    struct team_test test = {.check = check, .comm = comm};
    void (*const stages[])(struct team_test *) = {set_up, use_channel, use_kernel_calls};
    must(&test, status, "starting");
    choose_members(&test);
    bool all_passed = all_have_passed(&test);
    for (size_t i = 0; all_passed && i < sizeof(stages) / sizeof(stages[0]); i++) {
        stages[i](&test);
        all_passed = all_have_passed(&test);
    }
    const bool passed = report(check, &test.result);
    /* The abort ends what a failure has left. */
    if (comm && !all_passed)
        ferry_comm_abort(comm);
    ferry_comm_destroy(comm);
    ferry_free(test.host);
    return passed;
}
