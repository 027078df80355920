/* The ping-pong kernel for a memory channel. */
#include "bench/latency/memory_kernels.h"

/* A barrier, which tells every member whether all have succeeded, so that they leave the loop together. */
WORKER_FN bool barrier_all_ok(const struct memory_ping_pong_arguments *in, int status)
{
    if (status != FERRY_OK)
        *in->pingpong.status = status;
#ifdef __CUDACC__
    return __syncthreads_and(status == FERRY_OK) != 0;
#else
    return status == FERRY_OK;
#endif
}

WORKER_FN ferry_u32 flag_of(uint64_t round)
{
    return (ferry_u32)round % 0x80000000U + 1;
}

WORKER_FN bool send_round(const struct memory_ping_pong_arguments *in, ferry_crew crew, uint64_t round)
{
    const struct ping_pong_arguments *pingpong = &in->pingpong;
    if (pingpong->bytes > 0 && crew.member == 0)
        pingpong->base[0] = pingpong->base[pingpong->bytes - 1] = (unsigned char)ping_stamp(round);
    barrier_all_ok(in, FERRY_OK);
    if (in->in_packets)
        return barrier_all_ok(in, ferry_packets_put(&in->port, crew, 2 * pingpong->half, pingpong->base,
                                                    pingpong->bytes, flag_of(round)));
    if (pingpong->bytes > 0 && !barrier_all_ok(in, ferry_memory_put(&in->port, crew, pingpong->half,
                                                                    pingpong->base, pingpong->bytes)))
        return false;
    return barrier_all_ok(in, crew.member == 0 ? ferry_memory_signal(&in->port) : FERRY_OK);
}

/* Nobody answers before the whole crew has read its share, and the peer writes again only once answered. */
WORKER_FN bool receive_round(const struct memory_ping_pong_arguments *in, ferry_crew crew, uint64_t round,
                             uint64_t *wrong)
{
    const struct ping_pong_arguments *pingpong = &in->pingpong;
    unsigned char *received = pingpong->base + pingpong->half;
    const unsigned char stamp = (unsigned char)ping_stamp(round);
    int status = FERRY_OK;
    if (in->in_packets)
        status = ferry_packets_wait(&in->port, crew, received, received + pingpong->half, pingpong->bytes,
                                    flag_of(round));
    else if (crew.member == 0)
        status = ferry_memory_wait(&in->port, 1);
    if (!barrier_all_ok(in, status))
        return false;
    if (pingpong->bytes > 0 && crew.member == 0)
        *wrong += (uint64_t)((received[0] ^ stamp) | (received[pingpong->bytes - 1] ^ stamp)) != 0;
    return true;
}

KERNEL(memory_ping_pong)
{
    const struct ping_pong_arguments *pingpong = &in->pingpong;
    const ferry_crew crew = {self.id, self.count};
    uint64_t wrong = 0;
    bool is_ok = true;
    for (uint64_t i = 0; i < pingpong->rounds && is_ok; i++) {
        const uint64_t round = pingpong->first_round + i;
        if (pingpong->role == PING_SECOND) {
            is_ok = receive_round(in, crew, round, &wrong) && send_round(in, crew, round);
            continue;
        }
        worker_pause(self.id == 0 ? pingpong->gap_ns + i * pingpong->gap_step_ns : 0);
        const uint64_t start = ferry_now_ns();
        is_ok = send_round(in, crew, round) && receive_round(in, crew, round, &wrong);
        if (self.id == 0)
            pingpong->round_trips_ns[i] = ferry_now_ns() - start;
    }
    if (self.id == 0)
        *pingpong->wrong = wrong;
}
