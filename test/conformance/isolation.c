/* Tests ranks in separate containers, which share only the network namespace. */
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "test/conformance/memory_kinds.h"

enum { OWN_NAMESPACES = CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWUTS };

static void exchange_every_kind(struct rank *rank)
{
    enum { BYTES = 100000 };
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        const struct buffer data = share_kind(rank, kind, 2 * (size_t)BYTES);
        ferry_region_info peers;
        CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
        CHECK(peers.way != FERRY_WAY_ADDRESS && (kind != FERRY_HOST || peers.way == FERRY_WAY_SHARED_MEMORY));
        CHECK(kind != FERRY_GPU || !suite.moves_gpu_memory || peers.way == FERRY_WAY_DESCRIPTOR);
        fill(data.base, BYTES, 1 + (uint64_t)rank->id);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, BYTES, 0, BYTES));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(data.base + BYTES, BYTES, 1 + (uint64_t)rank->peer, 0));
        unshare_kind(rank, kind, data, 2 * (size_t)BYTES);
    }
}

/* Each is process 1 on a host called "box", and neither may trace the other. */
static int run_contained(int number, const int *pipe_ends)
{
    const ferry_options options = suite_options();
    ferry_id id;
    struct rank rank = {.id = number, .size = 2, .peer = 1 - number};
    CHECK(getpid() == 1 && sethostname("box", 3) == 0 && prctl(PR_SET_DUMPABLE, 0) == 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    mount("proc", "/proc", "proc", 0, NULL); /* where that is allowed, the other rank is hidden altogether */
    if (number == 0)
        CHECK(ferry_id_create(&options, &id) == FERRY_OK &&
              write(pipe_ends[1], &id, sizeof(id)) == sizeof(id));
    else
        CHECK(read(pipe_ends[0], &id, sizeof(id)) == sizeof(id));
    CHECK_OK(ferry_comm_create_id(&id, number, 2, &options, &rank.comm));
    exchange_every_kind(&rank);
    return ferry_comm_destroy(rank.comm) != FERRY_OK;
}

struct container {
    int rank;
    int pipe_ends[2];
};

static void start_container(void *argument)
{
    const struct container *container = argument;
    CHECK(unshare(OWN_NAMESPACES) == 0);
    const pid_t first = fork();
    _exit(first == 0 ? run_contained(container->rank, container->pipe_ends) : test_wait(first) != 0);
}

static void try_namespaces(void *unused)
{
    (void)unused;
    _exit(unshare(OWN_NAMESPACES) != 0);
}

TEST(ranks_with_equal_names_and_ids_in_separate_namespaces_share_memory)
{
    struct container container = {0, {-1, -1}};
    pid_t children[2] = {0, 0};
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers' own threads and files do not survive new namespaces");
    if (test_wait(test_fork(try_namespaces, NULL)) != 0)
        test_skip("this user may not make namespaces");
    CHECK(pipe(container.pipe_ends) == 0);
    for (; container.rank < 2; container.rank++)
        children[container.rank] = test_fork(start_container, &container);
    CHECK(test_wait(children[0]) == 0 && test_wait(children[1]) == 0);
}
