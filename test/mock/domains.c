/* Tests jobs on several trays of two GPUs, which are in one NVLink domain or in several. */
#include <stdio.h>

#include <ferry/collective.h>

#include "base/secret.h"
#include "test/conformance/pair.h"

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
