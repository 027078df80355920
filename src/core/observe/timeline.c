/* Placing this rank's events on rank 0's clock. */

#include "core/observe/trace.h"

enum { ROUND_TRIPS = 8 };

int ferry_serve_clock(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const uint64_t now = ferry_now_ns();
    (void)comm, (void)peer, (void)request;
    FERRY_REPLY_WITH(reply, now);
    return FERRY_OK;
}

/*
 * Rank 0 has read its clock within each round trip, which bounds the offset from both sides. If the bounds
 * allow 0, the two share a clock, as ranks on one machine mostly do.
 */
struct ferry_clock_sync ferry_clock_measure(ferry_comm *comm)
{
    const uint64_t deadline = ferry_deadline(FERRY_SECOND);
    struct ferry_clock_sync sync = {comm->rank == 0 ? ferry_now_ns() : 0, 0};
    int64_t least = INT64_MIN;
    int64_t most = INT64_MAX;
    uint64_t theirs = 0;
    const struct ferry_request request = {
        .kind = FERRY_REQUEST_CLOCK, .reply = &theirs, .reply_bytes = sizeof(theirs), .is_unlisted = true};
    for (int trip = 0; trip < ROUND_TRIPS && comm->rank != 0; trip++) {
        const uint64_t asked = ferry_now_ns();
        if (ferry_oob_request(comm->oob, 0, &request, deadline) != FERRY_OK)
            break;
        sync.at_ns = ferry_now_ns();
        least = (int64_t)(theirs - sync.at_ns) > least ? (int64_t)(theirs - sync.at_ns) : least;
        most = (int64_t)(theirs - asked) < most ? (int64_t)(theirs - asked) : most;
        sync.offset_ns = least <= 0 && most >= 0 ? 0 : least / 2 + most / 2;
    }
    return sync;
}

/* Clocks drift, so the offset goes from the first measurement's to the last's. */
uint64_t ferry_timeline_place(const struct ferry_timeline *timeline, uint64_t time_ns)
{
    const struct ferry_clock_sync *first = &timeline->first;
    const struct ferry_clock_sync *last = &timeline->last;
    if (last->at_ns == 0 || time_ns <= first->at_ns)
        return time_ns + (uint64_t)first->offset_ns;
    if (first->at_ns == 0 || time_ns >= last->at_ns)
        return time_ns + (uint64_t)last->offset_ns;
    const double part = (double)(time_ns - first->at_ns) / (double)(last->at_ns - first->at_ns);
    const int64_t drift = (int64_t)((uint64_t)last->offset_ns - (uint64_t)first->offset_ns);
    return time_ns + (uint64_t)first->offset_ns + (uint64_t)(int64_t)(part * (double)drift);
}
