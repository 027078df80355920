/* Pairs of ranks bat a number to and fro, and each adds one to it. Run it with: mpirun -np 2 ping_pong */
#include "example.h"

enum { ROUNDS = 200 };

/* In host memory, which kernels reach too. */
struct outcome {
    int status;
    uint64_t last, took_ns;
};

KERNEL play(ferry_port port, ferry_ref ref, const uint64_t *ball, bool serves, struct outcome *outcome)
{
    const uint64_t start_ns = ferry_now_ns();
    int status = FERRY_OK;
    for (int turn = 0; turn < 2 * ROUNDS && status == FERRY_OK; turn++) {
        /* The value travels in the trigger, and the signal behind it tells the peer that it has landed. */
        if (serves == (turn % 2 == 0))
            status = ferry_put_inline_signal(&port, ref, 0, *ball + 1, sizeof(*ball));
        else
            status = ferry_wait(&port, 1);
    }
    outcome->status = status;
    outcome->last = *ball;
    outcome->took_ns = ferry_now_ns() - start_ns;
}

int main(void)
{
    ferry_comm *comm = start();
    const int rank = ferry_comm_rank(comm);
    const bool serves = rank % 2 == 0;
    insist(ferry_comm_size(comm) % 2 == 0, "ping-pong takes an even number of ranks");

    uint64_t *ball;
    struct outcome *outcome;
    ferry_region *region;
    ferry_channel *channel;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*ball), (void **)&ball));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*outcome), (void **)&outcome));
    check(ferry_region_share(comm, ball, sizeof(*ball), &region));
    check(ferry_channel_open(comm, rank ^ 1, NULL, &channel));

    RUN(play, 1, ferry_channel_port(channel), ferry_region_ref(region), ball, serves, outcome);
    check_port(outcome->status);
    insist(outcome->last == (serves ? 2 * ROUNDS : 2 * ROUNDS - 1), "a stroke was lost");
    printf("rank %d: right, over %s, with %.1f us a stroke\n", rank, ferry_channel_transport(channel),
           (double)outcome->took_ns / (2e3 * ROUNDS));

    check(ferry_comm_destroy(comm)); /* finishes what was posted, and takes the channel and region with it */
    check(ferry_free(ball));
    check(ferry_free(outcome));
    return 0;
}
