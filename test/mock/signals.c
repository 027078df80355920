/* Tests signals to a kernel over a network that cannot reach its GPU. A thread reads the kernel's gauge. */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/memory_kinds.h"

enum { ROUNDS = 200, BYTES = 4096 };

static bool is_on_verbs(void)
{
    return strcmp(suite.transport, "verbs") == 0;
}

/* Every third signal has no put of its own, and so must not overtake those that follow theirs. */
static void signal_a_kernel(struct rank *rank)
{
    const ferry_channel_options options = {
        .poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_KERNEL, .transport = is_on_verbs() ? "verbs" : "tcp"};
    const struct buffer data = share_kind(rank, MEMORY_PINNED, (size_t)2 * ROUNDS * BYTES);
    const ferry_port port = ferry_channel_port(open_with(rank, rank->peer, options));
    const uint64_t *count = &port.arrived.gauge->count;
    const uint64_t first = __atomic_load_n(count, __ATOMIC_ACQUIRE), deadline = test_now_ms() + 60000;
    for (uint64_t round = 0; round < ROUNDS; round++)
        fill(data.base + round * BYTES, BYTES, 1 + round);
    barrier(rank);
    for (uint64_t round = 0; round < ROUNDS; round++)
        CHECK_OK(round % 3 == 2 ? ferry_signal(&port)
                                : ferry_put_signal(&port, data.ref, (ROUNDS + round) * BYTES, data.ref,
                                                   round * BYTES, BYTES));
    for (uint64_t round = 0; round < ROUNDS; round++) {
        while (__atomic_load_n(count, __ATOMIC_ACQUIRE) - first <= round) {
            CHECK(test_now_ms() < deadline);
            ferry_relax(1000);
        }
        CHECK(round % 3 == 2 || holds(data.base + (ROUNDS + round) * BYTES, BYTES, 1 + round, 0));
    }
    CHECK_OK(ferry_flush(&port));
    barrier(rank);
    CHECK_EQUAL(__atomic_load_n(count, __ATOMIC_ACQUIRE) - first, ROUNDS);
}

TEST(signals_over_a_network_follow_their_puts_to_a_kernels_gauge)
{
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    run_ranks(2, &options, signal_a_kernel);
    if (!is_on_verbs())
        return;
    setenv("VERBS_ATOMICS", "none", 1);
    run_ranks(2, &options, signal_a_kernel);
}
