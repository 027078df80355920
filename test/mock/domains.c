/* Tests jobs on several trays of two GPUs, which are in one NVLink domain or in several. */
#include <ferry/collective.h>
#include <ferry/suspend.h>

#include "base/secret.h"
#include "test/conformance/memory_kinds.h"
#include "test/conformance/pair.h"
#include "test/mock/mock.h"

enum { TRAY_GPUS = 2, MOST_RANKS = 8 };

/* Each string has a digit for each tray, or for each rank. */
static struct racks {
    const char *imex, *cliques;
    const char *islands; /* that the ranks must end up in */
    void (*body)(struct rank *);
} racks;

static ferry_id id;
static int tray;

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name for it */
struct ferry_token __wrap_ferry_node_token(void);

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
struct ferry_token __wrap_ferry_node_token(void)
{
    return (struct ferry_token){{1 + (uint64_t)tray, 1}};
}

static int job_size(void)
{
    return TRAY_GPUS * (int)strlen(racks.imex);
}

static void be_rank(void *number)
{
    struct rank rank = {.id = *(int *)number, .size = job_size()};
    ferry_options options = suite_options();
    tray = rank.id / TRAY_GPUS;
    set("MOCK_GPUS", "2");
    set("MOCK_NODE", (char[]){(char)('0' + tray), '\0'});
    set("MOCK_IMEX", (char[]){racks.imex[tray], '\0'});
    set("MOCK_CLIQUE", (char[]){racks.cliques[tray], '\0'});
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    CHECK_OK(ferry_options_set(&options, "FERRY_STAGING_SIZE", "256k"));
    CHECK_OK(ferry_comm_create_id(&id, rank.id, rank.size, &options, &rank.comm));
    racks.body(&rank);
    barrier(&rank);
    CHECK_OK(ferry_comm_destroy(rank.comm));
    free_allocations();
}

static void run_on(struct racks wanted)
{
    const ferry_options options = suite_options();
    pid_t processes[MOST_RANKS] = {0};
    racks = wanted;
    CHECK_OK(ferry_id_create(&options, &id));
    for (int rank = 1; rank < job_size(); rank++)
        processes[rank] = test_fork(be_rank, &rank);
    be_rank(&(int){0});
    for (int rank = 1; rank < job_size(); rank++)
        CHECK_EQUAL(test_wait(processes[rank]), 0);
}

static void check_islands(struct rank *rank)
{
    ferry_coll *coll = NULL;
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &coll));
    for (int other = 0; other < rank->size; other++)
        CHECK_EQUAL(ferry_coll_island(coll, other), racks.islands[other] - '0');
    CHECK_OK(ferry_coll_destroy(coll));
}

TEST(each_rack_is_an_island)
{
    run_on((struct racks){"121", "000", "001100", check_islands});
}

TEST(each_clique_of_a_rack_is_an_island)
{
    run_on((struct racks){"111", "556", "000011", check_islands});
}

TEST(a_domain_is_cut_to_the_island_size)
{
    set("FERRY_ISLAND_SIZE", "3");
    run_on((struct racks){"111", "000", "000111", check_islands});
}

TEST(without_nvml_cliques_that_cannot_map_each_other_leave_an_island_for_each_tray)
{
    set("MOCK_NVML", "0");
    run_on((struct racks){"11", "56", "0011", check_islands});
}

/* With the rank that has the same place in the other of two trays. */
static ferry_channel *open_across(struct rank *rank)
{
    rank->peer = (rank->id + TRAY_GPUS) % rank->size;
    return open_to(rank, rank->peer);
}

static _Atomic bool has_logged_the_cause;

static void note_the_cause(void *context, enum ferry_log_level level, const char *line)
{
    (void)context, (void)level;
    if (strstr(line, "fabric handle cannot be mapped"))
        has_logged_the_cause = true;
}

static void take_the_network(struct rank *rank)
{
    enum { HALF = 5000 };
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_INFO, note_the_cause, NULL));
    ferry_channel *channel = open_across(rank);
    CHECK(strcmp(ferry_channel_transport(channel), "cuda_ipc") != 0);
    CHECK(has_logged_the_cause);
    exchange(rank, channel, share_data(rank, 2 * HALF), HALF);
}

TEST(a_fabric_handle_that_imports_and_does_not_map_leaves_the_network)
{
    set("MOCK_NVML", "0");
    run_on((struct racks){"11", "56", .body = take_the_network});
}

static void signal_while_stuck(struct rank *rank)
{
    ferry_channel *channel = open_across(rank);
    CHECK_HAS(ferry_channel_transport(channel), "cuda_ipc");
    barrier(rank);
    mock_hold_calls(true);
    CHECK_OK(DO(channel, SIGNAL));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK_OK(DO(channel, FLUSH));
    mock_hold_calls(false);
}

TEST(a_bare_signal_between_trays_does_not_need_the_driver)
{
    run_on((struct racks){"11", "00", .body = signal_while_stuck});
}

/* The peer in the tray maps the buffer, and the others reach it by the network. */
static void put_to_a_team(struct rank *rank)
{
    enum { PART = 1000 };
    const size_t bytes = (size_t)rank->size * PART;
    unsigned char *buffer = allocate(rank, MEMORY_PLAIN, bytes);
    const struct buffer source = share_data(rank, PART);
    const ferry_channel_options options = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_team *team = NULL;
    ferry_channel *channel = NULL;
    fill(source.base, PART, 1 + (uint64_t)rank->id);
    CHECK_OK(ferry_team_create(rank->comm, bytes, &(ferry_team_options){.pointer = buffer}, &team));
    CHECK_OK(ferry_team_channel_open(team, &options, &channel));
    CHECK_OK(DO(channel, PUT, ferry_team_ref(team), source.ref, (uint64_t)rank->id * PART, 0, PART));
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    for (int member = 0; member < rank->size; member++)
        CHECK(holds(buffer + (size_t)member * PART, PART, 1 + (uint64_t)member, 0));
}

TEST(a_teams_channel_reaches_cuda_malloc_memory_in_all_trays)
{
    run_on((struct racks){"11", "00", .body = put_to_a_team});
}

static void suspend_both_ways(struct rank *rank)
{
    enum { HALF = 5000 };
    ferry_channel *channel = open_across(rank);
    const struct buffer data[] = {share_data(rank, 2 * HALF), share_kind(rank, MEMORY_PLAIN, 2 * HALF)};
    for (size_t i = 0; i < COUNT_OF(data); i++) {
        CHECK_OK(ferry_comm_suspend(rank->comm));
        CHECK_OK(ferry_comm_resume(rank->comm));
        exchange(rank, channel, data[i], HALF);
    }
}

TEST(both_ways_between_trays_work_after_a_resume)
{
    run_on((struct racks){"11", "00", .body = suspend_both_ways});
}
