/* Tests which transport the collectives choose between the islands of GPU ranks. */
#include <stdlib.h>
#include <string.h>

#include <ferry/collective.h>

#include "device/driver_use.h"
#include "test/conformance/teams.h"

static void check_transport(const struct rank *rank, const char *asked, const char *expected)
{
    ferry_coll *coll = NULL;
    ferry_coll_info info;
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.transport = asked}, &coll));
    CHECK_OK(ferry_coll_query(coll, &info));
    CHECK_EQUAL(info.islands, 2);
    CHECK(strcmp(info.transport, expected) == 0);
    CHECK_OK(ferry_coll_destroy(coll));
}

static void choose_transports(struct rank *rank)
{
    check_transport(rank, "auto", "shm");
    check_transport(rank, "cuda_ipc", "cuda_ipc");
}

TEST(a_transport_that_needs_the_driver_joins_islands_only_if_it_is_named)
{
    setenv("FERRY_ISLAND_SIZE", "1", 1);
    run_ranks(2, NULL, choose_transports);
}

TEST(only_the_transports_that_call_the_driver_declare_it)
{
    for (int i = 0; ferry_transport_name(i); i++) {
        const char *name = ferry_transport_name(i);
        CHECK_EQUAL(ferry_driver_use_of(name), strcmp(name, "cuda_ipc") == 0 ? FERRY_DRIVER_FOR_ALL_MEMORY
                                               : strcmp(name, "ucx") == 0    ? FERRY_DRIVER_FOR_GPU_MEMORY
                                                                             : FERRY_DRIVER_UNUSED);
    }
}
