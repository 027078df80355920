/* The kernel that times bare round trips to a host thread. */
#include "bench/common/round_trip_kernels.h"

KERNEL(bare_round_trip)
{
    uint64_t wrong = 0;
    *in->status = FERRY_OK;
    for (uint64_t i = 0; i < in->rounds; i++) {
        const uint64_t round = in->first_round + i;
        const uint64_t start = ferry_now_ns();
        if (in->source)
            in->source[0] = in->source[in->last_word] = round;
        ferry_fence_sys();
        ferry_store_sys(in->call, round);
        for (uint64_t polls = 1; ferry_acquire_sys(in->echo) != round; polls++) {
            ferry_relax(polls);
            if (polls % 1024 == 0 && ferry_now_ns() - start > in->timeout_ns) {
                *in->status = FERRY_ERR_TIMEOUT;
                return;
            }
        }
        if (in->source)
            wrong += ((in->received[0] ^ round) | (in->received[in->last_word] ^ round)) != 0;
        in->round_trips_ns[i] = ferry_now_ns() - start;
    }
    *in->wrong = wrong;
}
