/* Tests what suspends, resumes and teams' extensions take from the driver, and what they give back. */
#include <stdlib.h>
#include <unistd.h>

#include <ferry/collective.h>
#include <ferry/suspend.h>
#include <ferry/team_extension.h>

#include "device/backing.h"
#include "test/conformance/teams.h"
#include "test/mock/mock.h"

enum { BYTES = 5000, MIB = 1 << 20, LARGE = 4 * MIB };

static uint64_t suspendable_bytes(const struct rank *rank)
{
    ferry_comm_memory memory;
    CHECK_OK(ferry_comm_memory_query(rank->comm, &memory));
    return memory.suspendable_bytes;
}

static unsigned long count_mappings(void)
{
    return mock_count("cuMemMap") - mock_count("cuMemUnmap");
}

static unsigned long count_bindings(void)
{
    return mock_count("cuMulticastBindMem") - mock_count("cuMulticastUnbind");
}

/* Everything that a suspend has to deal with. The two teams and the coll's share a multicast object. */
struct scene {
    ferry_coll *coll;
    ferry_team *teams[2];
    ferry_channel *channels[2];
    void *data;
    uint64_t seed;
};

static int reduce_much(const struct scene *scene)
{
    return ferry_coll_allreduce(scene->coll, scene->data, scene->data, LARGE, FERRY_U8, FERRY_SUM, NULL);
}

static struct scene scene_with_coll(const struct rank *rank)
{
    struct scene scene = {.data = alloc_data(rank, LARGE)};
    mock_skip_kernels();
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &scene.coll));
    return scene;
}

static struct scene whole_scene(const struct rank *rank)
{
    const int turned[] = {2, 1, 0};
    struct scene scene = scene_with_coll(rank);
    CHECK_OK(reduce_much(&scene));
    for (int i = 0; i < 2; i++) {
        scene.teams[i] =
            make_team(rank, BYTES, (ferry_team_options){i ? turned : NULL, 3, FERRY_SIDE_KERNEL, NULL});
        scene.channels[i] = open_team_channel(scene.teams[i]);
        CHECK(strcmp(ferry_channel_transport(scene.channels[i]), "multicast") == 0);
        /* Flags are Ferry's own, so they go to the host and back. */
        fill(ferry_team_port_of(scene.teams[i]).own_flags, 64, 7);
    }
    barrier(rank);
    return scene;
}

/* By the old ports and addresses: member 0 puts to all, and everyone reads the next member's buffer. */
static void check_scene(const struct rank *rank, struct scene *scene)
{
    for (int i = 0; i < 2; i++) {
        const ferry_team *team = scene->teams[i];
        const ferry_team_port port = ferry_team_port_of(team);
        const ferry_ref ref = ferry_team_ref(team);
        CHECK(holds(port.own_flags, 64, 7, 0) && holds(port.own, BYTES, scene->seed, 0));
        barrier(rank);
        if (port.member == 0) {
            fill(port.own, BYTES, scene->seed + 1);
            CHECK_OK(DO(scene->channels[i], PUT_SIGNAL, ref, ref, 0, 0, BYTES));
        }
        CHECK_OK(DO(ferry_team_channel_member(scene->channels[i], 0), WAIT, .value = 1));
        CHECK(
            holds(ferry_team_address(team, ((int)port.member + 1) % rank->size), BYTES, scene->seed + 1, 0));
    }
    scene->seed++;
    CHECK_OK(reduce_much(scene));
    barrier(rank);
}

TEST_RANKS(a_suspend_gives_back_memory_mappings_and_multicast_objects, 3)
{
    struct scene scene = whole_scene(rank);
    check_scene(rank, &scene);
    const unsigned long outstanding = mock_outstanding();
    const int descriptors = test_count_descriptors();
    const size_t free_bytes = harness_gpu_free_bytes();
    const uint64_t bytes = suspendable_bytes(rank);
    CHECK(bytes > 32 * MIB && count_bindings() > 0);
    for (int cycle = 0; cycle < 3; cycle++) {
        CHECK_OK(ferry_comm_suspend(rank->comm));
        CHECK_EQUAL((harness_gpu_free_bytes() - free_bytes) / MIB, bytes / MIB);
        CHECK_EQUAL(suspendable_bytes(rank), bytes);
        CHECK_EQUAL(count_mappings(), 3); /* the program's own: two teams' buffers, and the data */
        CHECK_EQUAL(count_bindings(), 0);
        CHECK_EQUAL(mock_count("cuMemRelease"), mock_count("cuMemCreate") + mock_count("cuMulticastCreate") +
                                                    mock_count("cuMemImportFromShareableHandle") +
                                                    mock_count("cuMemRetainAllocationHandle"));
        CHECK_OK(ferry_comm_resume(rank->comm));
        check_scene(rank, &scene);
        CHECK_EQUAL(harness_gpu_free_bytes(), free_bytes);
        CHECK_EQUAL(mock_outstanding(), outstanding);
    }
    CHECK(test_count_descriptors() <= descriptors);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_team_destroy(scene.teams[1]));
    CHECK_OK(ferry_coll_destroy(scene.coll));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
    free_allocations();
    CHECK_EQUAL(mock_outstanding(), 0);
}

/* Unlike mock_fail() it fails every try, and Ferry tries a cuMemCreate twice. */
static const char *_Atomic failing_call;
static _Atomic unsigned long failing_from;

static enum mock_action fail_in_call(const char *call, const void *caller)
{
    const char *failing = failing_call;
    (void)caller;
    return failing && strcmp(call, failing) == 0 && mock_count(call) >= failing_from ? MOCK_FAILS : MOCK_RUNS;
}

static void fail_each_step(struct rank *rank)
{
    static const struct {
        const char *call;
        int rank;
        unsigned after;
    } steps[] = {{"cuMemCreate", 1, 0},
                 {"cuMemCreate", 2, 3},
                 {"cuMemCreate", 0, 4}, /* the scratch buffers */
                 {"cuMemExportToShareableHandle", 1, 1},
                 {"cuMemcpyAsync", 2, 1},
                 {"cuMulticastCreate", 0, 0},
                 {"cuMemImportFromShareableHandle", 1, 3},
                 {"cuMemMap", 2, 7},
                 {"cuMulticastAddDevice", 2, 0},
                 {"cuMulticastBindMem", 1, 2}};
    struct scene scene = whole_scene(rank);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    const unsigned long outstanding = mock_outstanding();
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        failing_from = mock_count(steps[i].call) + steps[i].after;
        failing_call = rank->id == steps[i].rank ? steps[i].call : NULL;
        const int status = ferry_comm_resume(rank->comm);
        failing_call = NULL;
        if (status == FERRY_OK || !strstr(ferry_last_error(), steps[i].call))
            test_fail(__FILE__, __LINE__, "step %zu gave %d: %s", i, status, ferry_last_error());
        CHECK_STATUS(ferry_comm_check_resumed(rank->comm), FERRY_ERR_ARGUMENT);
        CHECK_EQUAL(mock_outstanding(), outstanding);
    }
    CHECK_OK(ferry_comm_resume(rank->comm));
    check_scene(rank, &scene);

    if (rank->id == 1)
        mock_fail("cuMemcpyAsync", 1);
    CHECK(ferry_comm_suspend(rank->comm) != FERRY_OK && strstr(ferry_last_error(), "cuMemcpyAsync"));
    check_scene(rank, &scene);
    CHECK_OK(ferry_coll_destroy(scene.coll));
}

TEST(a_resume_that_fails_on_one_rank_fails_on_all_and_can_be_repeated)
{
    mock_intercept(fail_in_call);
    run_ranks(3, NULL, fail_each_step);
}

static const char *_Atomic fatal_call;

static enum mock_action die_in_call(const char *call, const void *caller)
{
    const char *fatal = fatal_call;
    (void)caller;
    if (fatal && strcmp(call, fatal) == 0)
        _exit(0);
    return MOCK_RUNS;
}

static struct {
    const char *call;
    bool is_in_resume;
} death;

static void die_midway(struct rank *rank)
{
    const struct scene scene = whole_scene(rank);
    if (death.is_in_resume)
        CHECK_OK(ferry_comm_suspend(rank->comm));
    fatal_call = rank->id == 1 ? death.call : NULL;
    CHECK((death.is_in_resume ? ferry_comm_resume : ferry_comm_suspend)(rank->comm) != FERRY_OK);
    CHECK_EQUAL(ferry_comm_check_resumed(rank->comm) != FERRY_OK, death.is_in_resume);
    CHECK_OK(ferry_coll_destroy(scene.coll));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
    free_allocations();
    CHECK_EQUAL(mock_outstanding(), 0);
}

static void run_with_a_death(void *unused)
{
    (void)unused;
    mock_intercept(die_in_call);
    run_ranks(3, NULL, die_midway);
}

STRESS;
TEST(a_death_in_any_step_of_a_suspend_or_resume_is_an_error)
{
    static const char *const calls[] = {"cuCtxSynchronize", "cuMemcpyAsync", "cuMemCreate",
                                        "cuMulticastAddDevice", "cuMulticastBindMem"};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        death.call = calls[i];
        death.is_in_resume = i >= 2;
        CHECK_EQUAL(test_wait(test_fork(run_with_a_death, NULL)), 0);
    }
}

/* A process maps a peer's allocation once, however many communicators use it. */
TEST_RANKS(a_mapping_stays_while_another_communicator_uses_it, 2)
{
    struct rank second = *rank;
    ferry_view view;
    CHECK_OK(ferry_comm_split(rank->comm, 0, 0, NULL, &second.comm));
    const struct buffer data = share_data(rank, BYTES);
    const struct buffer again = share(&second, data.base, BYTES);
    fill(data.base, BYTES, 1 + (uint64_t)rank->id);
    open_to(rank, rank->peer);
    CHECK_OK(ferry_region_map(again.region, rank->peer, FERRY_SIDE_KERNEL, &view));
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK(holds(view.base, BYTES, 1 + (uint64_t)rank->peer, 0));
    CHECK_OK(ferry_comm_suspend(second.comm));
    CHECK_EQUAL(count_mappings(), 1);
    CHECK_OK(ferry_comm_resume(second.comm));
    CHECK(holds(view.base, BYTES, 1 + (uint64_t)rank->peer, 0));
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK_OK(ferry_comm_destroy(second.comm));
}

/* ---- Scratch memory on demand ---- */

static void take_scratch_late(struct rank *rank)
{
    const size_t free_bytes = harness_gpu_free_bytes();
    const struct scene scene = scene_with_coll(rank);
    const uint64_t fresh = suspendable_bytes(rank);
    CHECK(fresh <= 16 * MIB);
    CHECK_OK(ferry_coll_allreduce(scene.coll, scene.data, scene.data, 1000, FERRY_U8, FERRY_SUM, NULL));
    CHECK_OK(ferry_coll_send(scene.coll, rank->peer, scene.data, LARGE, NULL));
    CHECK_OK(ferry_coll_barrier(scene.coll, NULL));
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK_EQUAL(suspendable_bytes(rank), fresh);
    CHECK(free_bytes - harness_gpu_free_bytes() <= fresh + LARGE);
    barrier(rank);
    /* The others make no call, and their streams do not move. */
    mock_hold_calls(rank->id != 0);
    barrier(rank);
    if (rank->id == 0)
        CHECK_OK(reduce_much(&scene));
    barrier(rank);
    mock_hold_calls(false);
    CHECK_EQUAL(suspendable_bytes(rank), fresh + 36 * MIB);
    if (rank->id != 0)
        CHECK_OK(reduce_much(&scene));
    CHECK_EQUAL(suspendable_bytes(rank), fresh + 36 * MIB);
    CHECK_OK(ferry_coll_destroy(scene.coll));
}

TEST(scratch_buffers_are_taken_by_the_first_large_call_of_any_rank)
{
    setenv("MOCK_MULTICAST", "2", 1);
    run_ranks(4, NULL, take_scratch_late);
}

TEST_RANKS(a_rank_without_room_for_scratch_buffers_fails_the_call_on_all, 2)
{
    const struct scene scene = scene_with_coll(rank);
    if (rank->id == 1)
        mock_fail_for_good("cuMemCreate");
    barrier(rank);
    CHECK_FAILS(reduce_much(&scene), FERRY_ERR_MEMORY, "34 MiB of scratch memory");
    CHECK_STATUS(ferry_coll_status(scene.coll), FERRY_ERR_MEMORY);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_coll_destroy(scene.coll));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

/* Rank 1 has multicast off, and so a smaller granularity. */
static void extend_a_team(struct rank *rank)
{
    const ferry_team_options with_pointer = {.pointer = alloc_data(rank, BYTES)};
    ferry_team *team = NULL;
    CHECK_FAILS(ferry_team_create_extensible(rank->comm, BYTES, 1, &with_pointer, &team), FERRY_ERR_ARGUMENT,
                "pointer");
    CHECK_FAILS(ferry_team_create_extensible(rank->comm, BYTES, (size_t)rank->id, NULL, &team),
                FERRY_ERR_MISMATCH, "extension_bytes");
    CHECK_OK(ferry_team_create_extensible(rank->comm, BYTES, BYTES, NULL, &team));
    const ferry_extension extension = ferry_team_extension(team);
    char *own = (char *)team_info(team).buffer + extension.offset;
    const char *peers = (char *)ferry_team_address(team, rank->peer) + extension.offset;
    CHECK(extension.offset == 4 * MIB && extension.bytes == 4 * MIB);
    if (rank->id == 1) {
        mock_fail("cuMemMap", 1);
        CHECK_FAILS(ferry_team_extend(team), FERRY_ERR_MEMORY, "cuMemMap");
    }
    CHECK_OK(ferry_team_extend(team));
    fill(own, BYTES, 1 + (uint64_t)rank->id);
    barrier(rank);
    CHECK(holds(peers, BYTES, 1 + (uint64_t)rank->peer, 0));
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK(holds(peers, BYTES, 1 + (uint64_t)rank->peer, 0));
}

TEST_RANKS(a_programs_extension_is_mapped_on_demand_and_keeps_its_contents, 2)
{
    ferry_options options = suite_options();
    struct rank other = *rank;
    CHECK_OK(ferry_options_set(&options, "FERRY_MULTICAST", rank->id == 1 ? "no" : "auto"));
    CHECK_OK(ferry_comm_split(rank->comm, 0, 0, &options, &other.comm));
    extend_a_team(&other);
    barrier(&other);
    CHECK_OK(ferry_comm_destroy(other.comm));
}

/* The team is made as a coll's scratch team is. The mock fills the start of new memory with other bytes. */
TEST_RANKS(a_resume_zeroes_an_extension_that_was_given_back, 2)
{
    ferry_team *team = NULL;
    CHECK_OK(ferry_team_create_extensible(rank->comm, BYTES, BYTES, NULL, &team));
    ferry_buffer_assign_around(team_info(team).buffer, rank->comm);
    CHECK_OK(ferry_team_extend(team));
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK(
        holds((char *)ferry_team_address(team, rank->peer) + ferry_team_extension(team).offset, BYTES, 0, 0));
    barrier(rank);
    CHECK_OK(ferry_team_destroy(team));
}
