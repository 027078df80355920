/*
 * Ping-pong with inline puts. Pairs of ranks pass a counter back and forth, each adds 1 to it, and the time
 * of one hop is printed. Run it with: mpirun -np 2 ping_pong
 */
#include "example.h"

enum { ROUNDS = 200 };

/* What the kernel reports. It is in host memory from ferry_alloc(), which kernels can write. */
struct result {
    int status;
    uint64_t last, took_ns;
};

KERNEL ping_pong(ferry_port port, ferry_ref ref, const uint64_t *counter, bool goes_first,
                 struct result *result)
{
    const uint64_t start_ns = ferry_now_ns();
    int status = FERRY_OK;
    for (int hop = 0; hop < 2 * ROUNDS && status == FERRY_OK; hop++) {
        /* The value needs no source buffer, and the signal tells the peer that it has arrived. */
        if (goes_first == (hop % 2 == 0))
            status = ferry_put_inline_signal(&port, ref, 0, *counter + 1, sizeof(*counter));
        else
            status = ferry_wait(&port, 1);
    }
    result->status = status;
    result->last = *counter;
    result->took_ns = ferry_now_ns() - start_ns;
}

int main(void)
{
    ferry_comm *comm = create_comm();
    const int rank = ferry_comm_rank(comm);
    const bool goes_first = rank % 2 == 0;
    require(ferry_comm_size(comm) % 2 == 0, "ping-pong takes an even number of ranks");

    uint64_t *counter;
    struct result *result;
    ferry_region *region;
    ferry_channel *channel;
    check(ferry_alloc(comm, FERRY_MEMORY_AUTO, sizeof(*counter), (void **)&counter));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(*result), (void **)&result));
    check(ferry_region_share(comm, counter, sizeof(*counter), &region));
    check(ferry_channel_open(comm, rank ^ 1, NULL, &channel));

    RUN(ping_pong, 1, ferry_channel_port(channel), ferry_region_ref(region), counter, goes_first, result);
    check_port(result->status);
    require(result->last == (goes_first ? 2 * ROUNDS : 2 * ROUNDS - 1), "a hop was lost");
    printf("rank %d: right, over %s, with %.1f us a hop\n", rank, ferry_channel_transport(channel),
           (double)result->took_ns / (2e3 * ROUNDS));

    check(ferry_comm_destroy(comm)); /* also completes the posts, and frees the channel and region */
    check(ferry_free(counter));
    check(ferry_free(result));
    return 0;
}
