/* Tests which provider is selected, and the reasons given for rejecting the others. */
#include <sched.h>

#include "test/libfabric/fixture.h"

TEST(hardware_comes_before_tcp_whatever_the_librarys_order)
{
    check_choice("tcp,no-device,raw-keys,cxi-like,efa-like", "libfabric 1.18, cxi-like on nic0");
    check_choice("no-rma,tcp", "tcp on lo");
}

TEST(ferry_ib_hca_filters_only_infiniband_and_roce)
{
    check_choice("verbs,tcp", "verbs on nic0");
    set("FERRY_IB_HCA", "mlx5");
    check_choice("verbs,tcp", "tcp on lo");
    check_choice("verbs,efa-like,tcp", "efa-like on nic0");
}

TEST(a_rank_without_a_gpu_never_asks_for_gpu_memory)
{
    check_choice("host-only,efa-like", "host-only on");
    set("FABRIC_PROVIDERS", "efa-like");
    run_pair(just_exchange);
    CHECK_EQUAL(fabric_mock_counts().hmem_queries, 0);
}

TEST(every_kind_of_registration_works_and_is_released)
{
    const char *const providers[] = {"efa-like", "cxi-like", "copying", "host-only", "tcp"};
    for (size_t i = 0; i < sizeof(providers) / sizeof(providers[0]); i++) {
        set("FABRIC_PROVIDERS", providers[i]);
        run_pair(just_exchange);
        CHECK_EQUAL(fabric_mock_counts().objects, 0);
    }
}

static void use_a_region_often(struct rank *rank)
{
    enum { HALF = 50000 };
    ferry_channel *first = open_to(rank, rank->peer);
    ferry_channel *second = open_with(rank, rank->peer, (ferry_channel_options){.tag = 1, .connection = 1});
    barrier(rank);
    const unsigned long before = fabric_mock_counts().exposed_regions;
    barrier(rank);
    const struct buffer data = share_data(rank, 2 * HALF);
    for (int i = 0; i < 4; i++)
        exchange(rank, i % 2 ? second : first, data, HALF);
    barrier(rank);
    CHECK_EQUAL(fabric_mock_counts().exposed_regions - before, rank->size);
    barrier(rank);
}

TEST(a_region_is_registered_once_for_all_connections)
{
    run_pair(use_a_region_often);
}

TEST(each_provider_is_listed_with_its_reason)
{
    const char *const wanted[][2] = {
        {"no-device", "provider no-device: it finds no device: No data available"},
        {"no-rma", "provider no-rma: it does not offer both FI_MSG and FI_RMA"},
        {"raw-keys", "demands a mode that Ferry does not have"},
        {"short", "provider short sends at most 8192 bytes"},
        {"efa-like", "efa-like on nic0"},
        {"tcp", "tcp on lo"},
        {"", ""}};
    ferry_comm *comm = alone_with("tcp,no-device,no-rma,raw-keys,short,efa-like");
    for (int i = 0; i < 7; i++) {
        ferry_provider_info info;
        CHECK_OK(ferry_provider_query(comm, "libfabric", i, &info));
        CHECK(strcmp(info.name, wanted[i][0]) == 0);
        CHECK_HAS(info.detail, wanted[i][1]);
        CHECK_EQUAL(info.status, i < 4 ? FERRY_ERR_UNSUPPORTED : FERRY_OK);
    }
    finish(comm);
}

TEST(no_provider_is_an_error_with_libfabrics_text)
{
    check_refusal("", FERRY_ERR_UNSUPPORTED,
                  "libfabric has no provider that finds a device: No data available");
    set("FI_PROVIDER", "efa");
    check_refusal("no-device", FERRY_ERR_UNSUPPORTED, "no provider for FI_PROVIDER=efa");
    check_refusal("no-device,no-rma", FERRY_ERR_UNSUPPORTED, "provider no-rma: ");
}

TEST(too_old_a_library_is_refused)
{
    set("FABRIC_VERSION", "16");
    check_refusal("efa-like", FERRY_ERR_UNSUPPORTED, "this is libfabric 1.16; Ferry needs 1.17");
}

TEST(the_oldest_library_works)
{
    set("FABRIC_VERSION", "17");
    run_pair(just_exchange);
}

static void differ_in_providers(struct rank *rank)
{
    ferry_channel *channel = NULL;
    for (int id = 0; id < rank->size; id++) {
        if (id == rank->id) {
            set("FABRIC_PROVIDERS", id == 0 ? "efa-like" : "tcp");
            CHECK_OK(ferry_transport_status(rank->comm, "libfabric"));
        }
        barrier(rank);
    }
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer, &(ferry_channel_options){.transport = "libfabric"},
                                   &channel),
                FERRY_ERR_UNSUPPORTED, "set the same FI_PROVIDER");
}

TEST(ranks_with_different_providers_are_told_so)
{
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    run_ranks(2, &options, differ_in_providers);
}

/* ---- A node with an RDMA device, where libfabric need not be named ---- */

static void run_beside_rdma(const char *providers, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    if (unshare(CLONE_NEWNS) != 0 || system("mount --make-rprivate / && mount -t tmpfs none /sys/class &&"
                                            "mkdir -p /sys/class/cxi/cxi0") != 0)
        test_skip("cannot make a mount namespace");
    set("FABRIC_PROVIDERS", providers);
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "^shm"));
    run_ranks(2, &options, body);
}

static void share_semaphores(struct rank *rank)
{
    const char *const choices[] = {NULL, "libfabric"};
    for (uint32_t i = 0; i < 4; i++) {
        ferry_channel *first =
            open_with(rank, rank->peer, (ferry_channel_options){.tag = i, .transport = choices[i / 2]});
        CHECK(strcmp(ferry_channel_transport(first), "libfabric") == 0);
        open_with(
            rank, rank->peer,
            (ferry_channel_options){.tag = 4 + i, .transport = choices[i % 2], .share_semaphore = first});
    }
}

TEST(channels_share_a_semaphore_whichever_of_them_names_the_transport)
{
    run_beside_rdma("cxi-like", share_semaphores);
}

static void take_tcp_unless_named(struct rank *rank)
{
    CHECK(strcmp(ferry_channel_transport(open_to(rank, rank->peer)), "tcp") == 0);
    open_with(rank, rank->peer, (ferry_channel_options){.tag = 1, .transport = "libfabric"});
}

TEST(a_provider_that_may_fall_back_to_sockets_runs_only_if_libfabric_is_named)
{
    run_beside_rdma("psm3", take_tcp_unless_named);
}

TEST(a_much_slower_nic_is_passed_over_unless_it_is_named)
{
    set("FABRIC_SPEEDS", "100,400");
    check_choice("efa-like", "on nic1");
    set("FERRY_NIC", "nic0,nic1");
    check_choice("efa-like", "on nic0");
}
