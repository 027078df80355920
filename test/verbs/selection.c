/* Tests the selection of NIC, port, GID, MTU and partition, and the errors when none fits. */
#include <stdarg.h>
#include <sys/resource.h>

#include "test/conformance/pair.h"
#include "test/verbs/mock/mock.h"

/* The description, or else the reason, has each of the words. They end with NULL. */
static void expect(int status, ...)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    char text[1000];
    va_list all_words;
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    CHECK_OK(ferry_comm_create_allgather(test_allgather_alone, NULL, 0, 1, &options, &comm));
    CHECK_STATUS(ferry_transport_describe(comm, "verbs", text, sizeof(text)), status);
    va_start(all_words, status);
    for (const char *words; (words = va_arg(all_words, const char *));)
        CHECK_HAS(status == FERRY_OK ? text : ferry_last_error(), words);
    va_end(all_words);
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}

#define EXPECT_CHOICE(...) expect(FERRY_OK, __VA_ARGS__, NULL)
#define EXPECT_REFUSAL(...) expect(FERRY_ERR_UNSUPPORTED, __VA_ARGS__, NULL)

static int refusal_status;
static const char *const *refusal_words;

static void fail_to_open(struct rank *rank)
{
    ferry_channel *channel = NULL;
    if (rank->id != 0)
        return;
    CHECK_STATUS(ferry_channel_open(rank->comm, 1, NULL, &channel), refusal_status);
    for (const char *const *words = refusal_words; *words; words++)
        CHECK_HAS(ferry_last_error(), *words);
}

static void expect_no_link(int status, const char *const *words)
{
    set("VERBS_DEVICES", "a,b");
    refusal_status = status;
    refusal_words = words;
    run_pair(fail_to_open);
    refusal_words = NULL;
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}

#define EXPECT_NO_LINK(status, ...) expect_no_link(status, (const char *const[]){__VA_ARGS__, NULL})

/* Of the first queue pair on that device, after traffic between "a" and "b". */
static struct ibv_qp_attr attributes_on(const char *device)
{
    struct verbs_pair_record record;
    set("VERBS_DEVICES", "a,b");
    if (!verbs_mock_pair(0, &record))
        run_pair(just_exchange);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
    CHECK_EQUAL(verbs_mock_counts().relaxed_regions, 0);
    for (unsigned i = 0;; i++) {
        CHECK(verbs_mock_pair(i, &record));
        if (strcmp(record.device, device) == 0)
            return record.attributes;
    }
}

/* ---- Devices and ports ---- */

TEST(a_machine_without_a_device_says_so)
{
    set("VERBS_DEVICES", "");
    EXPECT_REFUSAL("there is no RDMA device", "/dev/infiniband");
}

TEST(ports_that_are_not_active_are_passed_over_or_named)
{
    set("VERBS_DEVICES", "a,b");
    set("VERBS_a_PORTS", "down,init");
    set("VERBS_b_PORTS", "down,active");
    EXPECT_CHOICE("b port 2");
    set("FERRY_NIC", "a");
    EXPECT_REFUSAL("FERRY_NIC", "a port 1 is down", "a port 2 is not active yet: check the subnet manager");
    set("FERRY_NIC", "b:1");
    EXPECT_REFUSAL("b port 1 is down");
}

TEST(the_error_for_a_wrong_nic_name_lists_the_valid_ones)
{
    set("VERBS_DEVICES", "a,b");
    set("FERRY_NIC", "a,c");
    EXPECT_REFUSAL("no RDMA device \"c\"", "FERRY_NIC: a, b");
    set("FERRY_NIC", "a:2");
    expect(FERRY_ERR_ARGUMENT, "a has no port 2; allowed: 1 to 1", NULL);
    set("FERRY_NIC", "a:x");
    expect(FERRY_ERR_ARGUMENT, "\"a:x\" is no NIC", NULL);
}

TEST(a_filter_passes_nics_by_the_starts_of_their_names)
{
    set("VERBS_DEVICES", "n1,n10,other");
    set("VERBS_other_PORTS", "active,active");
    set("FERRY_NIC", "absent*,ot*:2");
    EXPECT_CHOICE("other port 2");
    set("FERRY_NIC", "^n1");
    EXPECT_CHOICE("other port 1");
    set("FERRY_NIC", "^=n1,other");
    EXPECT_CHOICE("n10 port 1");
    set("FERRY_NIC", "=n,oth");
    EXPECT_REFUSAL("FERRY_NIC", "its filter passes none");
}

TEST(ferry_ib_hca_is_always_a_filter_and_yields_to_ferry_nic)
{
    set("VERBS_DEVICES", "n1,n10,other");
    set("FERRY_IB_HCA", "absent,ot");
    EXPECT_CHOICE("other port 1");
    set("FERRY_IB_HCA", "^*");
    EXPECT_REFUSAL("FERRY_IB_HCA", "its filter passes none");
    set("FERRY_NIC", "n10");
    EXPECT_CHOICE("n10 port 1");
}

TEST(ferry_ib_hca_takes_nccls_entries_with_a_rail_and_a_plane)
{
    set("VERBS_DEVICES", "n1,other");
    set("VERBS_other_PORTS", "active,active");
    set("FERRY_IB_HCA", "=other:2:0:1");
    EXPECT_CHOICE("other port 2");
    set("FERRY_IB_HCA", "=n1::0:1");
    EXPECT_CHOICE("n1 port 1");
    set("FERRY_IB_HCA", "^n1::0");
    EXPECT_CHOICE("other port 1");
}

TEST(several_nics_are_taken_in_turn_and_of_one_kind)
{
    set("VERBS_DEVICES", "n10,storage,n9");
    set("VERBS_LINK", "ib");
    set("VERBS_storage_LINK", "roce");
    set("FERRY_NIC_COUNT", "2");
    EXPECT_CHOICE("n9 port 1, LID 3", "4096; n10 port 1");
    set("FERRY_NIC", "storage, n9:1");
    EXPECT_CHOICE("storage port 1", "4096; n9 port 1");
}

TEST(one_fast_port_is_preferred_to_two_slow_ones_of_the_other_kind)
{
    set("VERBS_DEVICES", "ib0,eth0,eth1");
    set("VERBS_ib0_LINK", "ib");
    EXPECT_CHOICE("eth0 port 1");
    set("VERBS_ib0_SPEED", "64");
    EXPECT_CHOICE("ib0 port 1");
}

TEST(a_much_slower_port_is_passed_over_unless_it_is_named_or_the_slow_ones_carry_more)
{
    set("VERBS_DEVICES", "a,b");
    set("VERBS_SPEED", "64");
    set("VERBS_b_SPEED", "128");
    EXPECT_CHOICE("b port 1");
    set("VERBS_DEVICES", "a,b,c,d");
    EXPECT_CHOICE("a port 1");
    set("FERRY_NIC", "a,b");
    EXPECT_CHOICE("a port 1");
}

static void name_a_nic(struct rank *rank)
{
    ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.nic = "c"});
    exchange(rank, channel, share_data(rank, 2000), 1000);
}

TEST(a_nic_that_a_channel_names_serves_both_directions)
{
    set("VERBS_DEVICES", "a,b,c");
    set("VERBS_c_NETWORK", "1");
    run_pair(name_a_nic);
}

/* ---- Rails that reach only their own kind ---- */

static _Atomic unsigned changes_of_rail;

static void count_changes(void *context, enum ferry_log_level level, const char *line)
{
    (void)context, (void)level;
    changes_of_rail += strstr(line, "their NICs on its own rail") != NULL;
}

static void exchange_with_all(struct rank *rank)
{
    const struct buffer data = share_data(rank, 2000);
    for (int distance = 1; distance < rank->size; distance++) {
        rank->peer = rank->id ^ distance;
        exchange(rank, open_to(rank, rank->peer), data, 1000);
    }
}

static void separate_rails(void)
{
    set("VERBS_DEVICES", "a,b,c,d");
    set("VERBS_b_NETWORK", "1");
    set("VERBS_c_NETWORK", "2");
    set("VERBS_d_NETWORK", "3");
    set("FERRY_IB_TIMEOUT", "10");
}

TEST(each_rank_finds_that_rails_are_separate_and_then_keeps_to_its_own)
{
    separate_rails();
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_INFO, count_changes, NULL));
    run_ranks(4, NULL, exchange_with_all);
    CHECK_EQUAL(changes_of_rail, 4);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}

/* Only the rank that has the bad NIC fails with two peers. */
TEST(one_peers_bad_nic_is_not_taken_for_separate_rails)
{
    set("VERBS_DEVICES", "a,b,c,d");
    set("VERBS_d_NETWORK", "1");
    set("FERRY_IB_TIMEOUT", "10");
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_INFO, count_changes, NULL));
    run_ranks(4, NULL, exchange_with_all);
    CHECK_EQUAL(changes_of_rail, 1);
}

static void open_with_a_nic_each(struct rank *rank)
{
    struct rank own = *rank;
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_NIC", rank->id == 0 ? "a" : "b"));
    CHECK_OK(
        ferry_comm_create_allgather(test_allgather_over_comm, rank->comm, rank->id, 2, &options, &own.comm));
    fail_to_open(&own);
    barrier(&own);
    CHECK_OK(ferry_comm_destroy(own.comm));
}

TEST(a_peer_takes_no_nic_on_another_rail_that_its_settings_leave_out)
{
    static const char *const words[] = {"to rank 1 at b port 1", NULL};
    separate_rails();
    refusal_status = FERRY_ERR_SYSTEM;
    refusal_words = words;
    run_pair(open_with_a_nic_each);
}

/* ---- GIDs ---- */

TEST(a_routable_v2_gid_is_chosen)
{
    EXPECT_CHOICE("GID 3 (RoCE v2, 192.0.2.1)");
    set("VERBS_GIDS", "v1/fe80::1,v2/fe80::1,v1/2001:db8::1,v2/2001:db8::1");
    EXPECT_CHOICE("GID 3 (RoCE v2, 2001:db8::1)");
    set("VERBS_GIDS", "!,-,v2/::,v2/169.254.0.1,v2/2001:db8::1,!,-,v2/192.0.2.7,v2/192.0.2.8");
    EXPECT_CHOICE("GID 7 (RoCE v2, 192.0.2.7)");
}

TEST(without_a_routable_gid_the_table_is_listed)
{
    set("VERBS_GIDS", "v1/fe80::1,!,v2/fe80::1");
    EXPECT_REFUSAL("nic0 port 1 has no routable", "FERRY_IB_GID_INDEX",
                   "GID 0 (RoCE v1, fe80::1), GID 2 (RoCE v2, fe80::1)");
    set("FERRY_IB_GID_INDEX", "1");
    EXPECT_REFUSAL("nic0 port 1 has no GID 1: change FERRY_IB_GID_INDEX", "GID 2 (RoCE v2, fe80::1)");
    set("FERRY_IB_GID_INDEX", "2");
    EXPECT_CHOICE("GID 2 (RoCE v2, fe80::1)");
    run_pair(just_exchange);
}

TEST(two_ends_find_the_family_that_both_have_wherever_it_is)
{
    set("VERBS_a_GIDS", "v2/192.0.2.1,v2/2001:db8::1");
    set("VERBS_b_GIDS", "v2/fe80::2,-,!,-,v2/2001:db8::2");
    CHECK_EQUAL(attributes_on("a").ah_attr.grh.sgid_index, 1);
    CHECK_EQUAL(attributes_on("b").ah_attr.grh.sgid_index, 4);
}

TEST(two_ends_with_no_family_in_common_are_refused)
{
    set("VERBS_b_GIDS", "v2/2001:db8::2");
    EXPECT_NO_LINK(FERRY_ERR_UNSUPPORTED, "a port 1 has GID 3 (RoCE v2, 192.0.2.1)", "b port 1 has GID 0",
                   "FERRY_IB_GID_INDEX");
}

/* ---- The queue pair ---- */

TEST(the_partition_class_level_and_timeout_reach_the_queue_pair)
{
    set("VERBS_a_PKEYS", "0xffff,0x0005,0x8005");
    set("VERBS_b_PKEYS", "0xffff,0x8005");
    set("FERRY_IB_PKEY", "5");
    set("FERRY_IB_TRAFFIC_CLASS", "106");
    set("FERRY_IB_SERVICE_LEVEL", "3");
    set("FERRY_IB_TIMEOUT", "17");
    set("FERRY_IB_MTU", "512");
    const struct ibv_qp_attr a = attributes_on("a");
    CHECK(a.pkey_index == 2 && attributes_on("b").pkey_index == 1);
    CHECK(a.ah_attr.grh.traffic_class == 106 && a.ah_attr.sl == 3 && a.timeout == 17 && a.retry_cnt == 6);
    CHECK_EQUAL(a.path_mtu, IBV_MTU_512);
}

TEST(infiniband_goes_by_lid_with_the_smaller_mtu_and_message)
{
    set("VERBS_LINK", "ib");
    set("VERBS_b_MTU", "1024");
    set("VERBS_b_MESSAGE", "5000");
    const struct ibv_qp_attr a = attributes_on("a");
    CHECK(!a.ah_attr.is_global && a.ah_attr.dlid == 2 && a.path_mtu == IBV_MTU_1024);
}

TEST(a_partition_or_mtu_that_the_port_lacks_is_refused)
{
    set("FERRY_IB_PKEY", "5");
    EXPECT_REFUSAL("nic0 port 1 is not in partition 0x5", "FERRY_IB_PKEY", "65535");
    set("FERRY_IB_PKEY", "auto");
    set("VERBS_MTU", "1024");
    set("FERRY_IB_MTU", "4096");
    EXPECT_REFUSAL("nic0 port 1 has an MTU of 1024", "FERRY_IB_MTU");
}

TEST(ends_of_different_kinds_or_partitions_are_refused)
{
    set("FERRY_NIC", "a,b");
    set("VERBS_a_LINK", "ib");
    EXPECT_NO_LINK(FERRY_ERR_UNSUPPORTED, "b port 1 is RoCE", "rank 0's a port 1 is InfiniBand", "FERRY_NIC");
    set("VERBS_b_LINK", "ib");
    set("VERBS_b_PKEYS", "0x8005");
    EXPECT_NO_LINK(FERRY_ERR_UNSUPPORTED, "b port 1 is in partition 0x8005", "FERRY_IB_PKEY");
}

/* ---- Other failures ---- */

TEST(a_peer_out_of_reach_is_named_with_the_status)
{
    set("VERBS_NETWORK", "-1");
    set("FERRY_IB_TIMEOUT", "10");
    EXPECT_NO_LINK(
        FERRY_ERR_SYSTEM,
        "from a port 1, GID 3 (RoCE v2, 192.0.2.1), to rank 1 at b port 1, GID 3 (RoCE v2, 192.0.2.2)",
        "transport retry counter exceeded", "FERRY_IB_GID_INDEX");
}

STRESS;
TEST(a_peer_out_of_reach_is_found_in_seconds_whatever_the_timeout)
{
    const uint64_t start = test_now_ms();
    set("VERBS_NETWORK", "-1");
    set("FERRY_IB_TIMEOUT", "31");
    EXPECT_NO_LINK(FERRY_ERR_TIMEOUT, "from a port 1, GID 3", "to rank 1 at b port 1", "no completion",
                   "FERRY_NIC");
    CHECK(test_now_ms() - start < 15000);
}

static void leave_during_an_open(struct rank *rank)
{
    ferry_channel *channel = NULL;
    const uint64_t began_ms = test_now_ms();
    if (rank->id == 0) {
        CHECK_STATUS(ferry_channel_open(rank->comm, 1, NULL, &channel), FERRY_ERR_PEER_GONE);
        CHECK(test_now_ms() - began_ms < 3000);
    } else {
        test_sleep_ms(300);
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST(an_open_that_waits_for_the_network_ends_when_the_peer_leaves)
{
    set("VERBS_DEVICES", "a,b");
    set("VERBS_NETWORK", "-1");
    set("FERRY_IB_TIMEOUT", "31");
    run_pair(leave_during_an_open);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}

TEST(too_little_locked_memory_is_named_with_its_limit)
{
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){4096, 4096}) == 0);
    set("VERBS_LOCKED", "0");
    expect(FERRY_ERR_MEMORY, "nic0 port 1 cannot register", "RLIMIT_MEMLOCK", "4096 bytes", "ulimit -l",
           NULL);
}
