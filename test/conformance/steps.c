/* Runs steps and workloads on the suite's producer, which is a kernel or CPU threads. */
#include <string.h>

#include "test/conformance/ranks.h"

enum { MOST_STEPS = 8192, MOST_WORKERS = 4096, MOST_WORKLOADS = 4 };

/* Allocated once, because freeing pinned memory waits for the kernels of the process's other ranks. */
struct scratch {
    struct step steps[MOST_STEPS];
    uint64_t counts[MOST_WORKLOADS][MOST_WORKERS];
    int statuses[MOST_WORKLOADS][MOST_WORKERS];
    unsigned workloads;
};

static struct scratch *scratch_of(const struct rank *rank)
{
    static _Thread_local struct scratch *scratch;
    if (!scratch)
        scratch = alloc_host(rank, sizeof(*scratch));
    return scratch;
}

int take_steps(const struct rank *rank, ferry_channel *channel, struct step *steps, size_t count)
{
    const struct take_steps_arguments arguments = {ferry_channel_port(channel), scratch_of(rank)->steps,
                                                   count};
    CHECK(count <= MOST_STEPS);
    memcpy(arguments.steps, steps, count * sizeof(*steps));
    launch_run(&take_steps_kernel, (struct shape){suite.gpu_posts, 1, 1}, &arguments);
    memcpy(steps, arguments.steps, count * sizeof(*steps));
    for (size_t i = 0; i < count; i++)
        if (steps[i].status != FERRY_OK)
            return steps[i].status;
    return FERRY_OK;
}

int take_step(const struct rank *rank, ferry_channel *channel, struct step step, uint64_t *value)
{
    int status = take_steps(rank, channel, &step, 1);
    if (value)
        *value = step.value;
    return status;
}

uint64_t workload_workers(struct workload_plan plan)
{
    return suite.gpu_posts ? plan.blocks * plan.threads : plan.cpu_workers;
}

struct workload workload_start(const struct rank *rank, int peer, ferry_channel *const *channels,
                               size_t count, struct workload_plan plan)
{
    struct scratch *scratch = scratch_of(rank);
    const unsigned which = scratch->workloads++ % MOST_WORKLOADS;
    struct workload workload = {.workers = workload_workers(plan),
                                .arguments = {.peer = peer,
                                              .step = plan.step,
                                              .to_stride = plan.to_stride,
                                              .times = plan.times,
                                              .successes = scratch->counts[which],
                                              .statuses = scratch->statuses[which]}};
    CHECK(workload.workers <= MOST_WORKERS);
    /* The table goes with the communicator. */
    CHECK_OK(ferry_port_table_create(rank->comm, channels, count,
                                     suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                     &workload.arguments.table));
    const struct shape shape = suite.gpu_posts ? (struct shape){true, plan.blocks, plan.threads}
                                               : (struct shape){false, 1, plan.cpu_workers};
    workload.launch = launch_create(&repeat_step_kernel, shape, &workload.arguments);
    launch_start(workload.launch);
    return workload;
}

uint64_t workload_finish(struct workload *workload, int allowed)
{
    uint64_t successes = 0;
    launch_finish(workload->launch);
    for (uint64_t id = 0; id < workload->workers; id++) {
        if (workload->arguments.statuses[id] != FERRY_OK)
            CHECK_STATUS(workload->arguments.statuses[id], allowed);
        successes += workload->arguments.successes[id];
    }
    return successes;
}

void stream_and_check(const struct rank *rank, ferry_channel *channel, uint64_t messages, uint64_t bytes,
                      uint64_t bare)
{
    struct scratch *scratch = scratch_of(rank);
    const struct buffer data = share_with_workers(rank, messages * bytes);
    const struct shape shape = {suite.gpu_posts, 1, suite.gpu_posts ? 512 : 2};
    const struct stream_messages_arguments arguments = {
        ferry_channel_port(channel), rank->id == 0,       data.ref, data.base, messages, bytes, bare,
        scratch->counts[0],          scratch->statuses[0]};
    launch_run(&stream_messages_kernel, shape, &arguments);
    for (unsigned id = 0; id < shape.threads; id++) {
        CHECK_OK(arguments.statuses[id]);
        CHECK_EQUAL(arguments.wrong[id], 0);
    }
    CHECK_OK(rank->id == 0 ? DO(channel, FLUSH) : DO(channel, WAIT, .value = bare));
    barrier(rank);
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);
}
