/*
 * Checking teams. The ranks meet after each stage, which keeps set-up and freeing, which can wait for
 * kernels, away from the time when any has a kernel running.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/team.h>

#include "harness/launch.h"
#include "tools/check/check.h"
#include "tools/check/team_kernel.h"

enum { GPU_WORKERS = 256 };

/* A rank's, for rank 0 to print. */
struct verdict {
    char failure[TEXT_BYTES];
    bool is_first, is_mapped, has_multicast, channel_multicasts;
    int size;
    char reason[400];
};

/* In host memory that kernels reach. */
struct desk {
    unsigned char source[PART_BYTES];
    int statuses[GPU_WORKERS];
    ferry_port members[MOST_FOR_ALL_PAIRS];
};

struct trial {
    const struct check *check;
    ferry_comm *comm;
    int ranks[MOST_FOR_ALL_PAIRS], size;
    bool on_gpu;
    ferry_team *team;
    ferry_team_info info;
    ferry_channel *channel;
    struct desk *desk;
    ferry_region *source;
    struct verdict verdict;
};

static bool must(struct trial *trial, int status, const char *doing)
{
    if (status != FERRY_OK && !trial->verdict.failure[0])
        snprintf(trial->verdict.failure, TEXT_BYTES, "%s: %s", doing, ferry_last_error());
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
static void choose_members(struct trial *trial)
{
    const struct check *check = trial->check;
    const int first = check->rank / MOST_FOR_ALL_PAIRS * MOST_FOR_ALL_PAIRS;
    trial->on_gpu = true;
    for (int rank = first; rank < check->size && trial->size < MOST_FOR_ALL_PAIRS; rank++) {
        trial->ranks[trial->size++] = rank;
        trial->on_gpu &= check->ranks[rank].gpu >= 0;
    }
}

static void write_inputs(struct trial *trial)
{
    uint32_t *inputs = harness_alloc(1, AREA_BYTES);
    for (size_t i = 0; i < AREA_BYTES / sizeof(*inputs); i++)
        inputs[i] = input_of(trial->info.member, i);
    harness_copy(trial->on_gpu, trial->info.buffer, inputs, AREA_BYTES);
    free(inputs);
    for (size_t i = 0; i < PART_BYTES; i++)
        trial->desk->source[i] = part_byte(trial->info.member, i);
}

static void set_up(struct trial *trial)
{
    const enum ferry_side side = trial->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const ferry_team_options members = {trial->ranks, trial->size, side, NULL};
    const ferry_channel_options sides = {.poster = side, .waiter = side};
    const size_t bytes = AREAS_BYTES + (size_t)trial->size * PART_BYTES;
    void *desk = NULL;
    if (!must(trial, ferry_team_create(trial->comm, bytes, &members, &trial->team), "making a team") ||
        !must(trial, ferry_team_query(trial->team, &trial->info), "making a team") ||
        !must(trial, ferry_alloc(trial->comm, FERRY_MEMORY_HOST, sizeof(struct desk), &desk), "allocating"))
        return;
    trial->desk = desk;
    if (!must(trial, ferry_region_register(trial->comm, desk, PART_BYTES, &trial->source), "registering") ||
        !must(trial, ferry_team_channel_open(trial->team, &sides, &trial->channel), "opening its channel"))
        return;
    write_inputs(trial);
    for (int member = 0; member < trial->size; member++)
        trial->desk->members[member] = ferry_channel_port(ferry_team_channel_member(trial->channel, member));
    trial->verdict = (struct verdict){.is_first = trial->info.member == 0,
                                      .is_mapped = trial->info.is_mapped,
                                      .has_multicast = trial->info.multicast != NULL,
                                      .channel_multicasts =
                                          strcmp(ferry_channel_transport(trial->channel), "multicast") == 0,
                                      .size = trial->size};
    memcpy(trial->verdict.reason, trial->info.reason, sizeof(trial->verdict.reason));
}

static void judge_kernel(struct trial *trial, unsigned workers, const char *doing)
{
    for (unsigned id = 0; id < workers && !trial->verdict.failure[0]; id++)
        if (trial->desk->statuses[id] != FERRY_OK)
            snprintf(trial->verdict.failure, TEXT_BYTES, "%s: %s: %s", doing,
                     ferry_status_name(trial->desk->statuses[id]),
                     ferry_channel_status(trial->channel) != FERRY_OK ? ferry_last_error() : "in a kernel");
}

static void compare(struct trial *trial, size_t offset, const void *wanted, size_t bytes, const char *doing)
{
    unsigned char *found = harness_alloc(1, bytes);
    size_t right = 0;
    harness_copy(trial->on_gpu, found, (char *)trial->info.buffer + offset, bytes);
    while (right < bytes && found[right] == ((const unsigned char *)wanted)[right])
        right++;
    if (right < bytes && !trial->verdict.failure[0])
        snprintf(trial->verdict.failure, TEXT_BYTES, "%s: byte %zu of %zu is wrong", doing, right, bytes);
    free(found);
}

static void use_channel(struct trial *trial)
{
    struct swap_parts_arguments in = {.to_all = ferry_channel_port(trial->channel),
                                      .members = trial->desk->members,
                                      .size = (unsigned)trial->size,
                                      .buffers = ferry_team_ref(trial->team),
                                      .source = ferry_region_ref(trial->source),
                                      .offset = AREAS_BYTES + (uint64_t)trial->info.member * PART_BYTES,
                                      .status = trial->desk->statuses};
    memcpy(&in.last_bytes, trial->desk->source + PART_BYTES - INLINE_BYTES, INLINE_BYTES);
    launch_run(&swap_parts_kernel, (struct shape){trial->on_gpu, 1, 1}, &in);
    judge_kernel(trial, 1, "the team's channel");
    const size_t bytes = (size_t)trial->size * PART_BYTES;
    unsigned char *parts = harness_alloc(1, bytes);
    for (size_t i = 0; i < bytes; i++)
        parts[i] = part_byte((int)(i / PART_BYTES), i % PART_BYTES);
    compare(trial, AREAS_BYTES, parts, bytes, "puts on the team's channel");
    free(parts);
}

static void use_kernel_calls(struct trial *trial)
{
    const struct shape shape = {trial->on_gpu, 1, trial->on_gpu ? GPU_WORKERS : 1};
    const struct reduce_areas_arguments in = {ferry_team_port_of(trial->team), trial->desk->statuses};
    if (!trial->info.is_mapped)
        return;
    launch_run(&reduce_areas_kernel, shape, &in);
    judge_kernel(trial, shape.threads, "the kernel calls");
    uint32_t *sums = harness_alloc(1, AREA_BYTES);
    for (size_t i = 0; i < AREA_BYTES / sizeof(*sums); i++)
        for (int member = 0; member < trial->size; member++)
            sums[i] += input_of(member, i);
    compare(trial, AREA_BYTES, sums, AREA_BYTES, "load-reduce and store");
    compare(trial, 2 * (size_t)AREA_BYTES, sums, AREA_BYTES, "reduce");
    free(sums);
}

/* Collective. */
static bool all_are_well(struct trial *trial)
{
    const struct check *check = trial->check;
    const bool has_failed = trial->verdict.failure[0] != '\0';
    bool *failures = harness_alloc((size_t)check->size, sizeof(*failures));
    bool is_well = must(trial, ferry_allgather(check->control, &has_failed, failures, sizeof(has_failed)),
                        "waiting for the others");
    for (int rank = 0; rank < check->size; rank++)
        is_well &= !failures[rank];
    free(failures);
    return is_well;
}

static void print_team(int first, const struct verdict *team)
{
    printf("  ranks %d to %d: channel by %s, kernel calls %s%s%s\n", first, first + team->size - 1,
           team->channel_multicasts ? "multicast" : "fan-out",
           team->has_multicast ? "by multicast"
           : team->is_mapped   ? "by loops"
                               : "not usable",
           team->reason[0] ? ", because: " : "", team->reason);
}

static bool print_verdict(const struct check *check, const struct verdict *all)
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

static bool report(const struct check *check, const struct verdict *own)
{
    if (check->rank != 0)
        return ferry_send(check->control, 0, TAG_REPORT, own, sizeof(*own)) == FERRY_OK;
    struct verdict *all = harness_alloc((size_t)check->size, sizeof(*all));
    all[0] = *own;
    for (int rank = 1; rank < check->size; rank++)
        if (ferry_recv(check->control, rank, TAG_REPORT, &all[rank], sizeof(*all), NULL) != FERRY_OK)
            snprintf(all[rank].failure, TEXT_BYTES, "did not report: %s", ferry_last_error());
    const bool is_well = print_verdict(check, all);
    free(all);
    return is_well;
}

bool check_teams(const struct check *check, int status, ferry_comm *comm)
{
    struct trial trial = {.check = check, .comm = comm};
    void (*const stages[])(struct trial *) = {set_up, use_channel, use_kernel_calls};
    must(&trial, status, "starting");
    choose_members(&trial);
    bool all_went_well = all_are_well(&trial);
    for (size_t i = 0; all_went_well && i < sizeof(stages) / sizeof(stages[0]); i++) {
        stages[i](&trial);
        all_went_well = all_are_well(&trial);
    }
    const bool is_well = report(check, &trial.verdict);
    /* The abort ends what a failure has left. */
    if (comm && !all_went_well)
        ferry_comm_abort(comm);
    ferry_comm_destroy(comm);
    ferry_free(trial.desk);
    return is_well;
}
