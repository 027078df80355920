/* The ping-pong kernels for a port channel. */
#include "bench/latency/ping_kernels.h"

#include "bench/common/narrow_kernel.h"
#include "bench/options/flags.h"

enum form { FORM_SIGNAL, FORM_INLINE, FORM_PUT };

WORKER_FN int send_round(const struct ping_pong_arguments *in, enum form form, uint64_t round)
{
    if (form == FORM_SIGNAL)
        return ferry_signal(&in->port);
    if (form == FORM_INLINE)
        return ferry_put_inline_signal(&in->port, in->data, in->half, ping_stamp(round), in->bytes);
    in->base[0] = in->base[in->bytes - 1] = (unsigned char)ping_stamp(round);
    return ferry_put_signal(&in->port, in->data, in->half, in->data, 0, in->bytes);
}

WORKER_FN int receive_round(const struct ping_pong_arguments *in, uint64_t round, uint64_t *wrong)
{
    const unsigned char *received = in->base + in->half;
    const unsigned char stamp = (unsigned char)ping_stamp(round);
    int status = ferry_wait(&in->port, 1);
    if (in->bytes > 0 && status == FERRY_OK)
        *wrong += (uint64_t)((received[0] ^ stamp) | (received[in->bytes - 1] ^ stamp)) != 0;
    return status;
}

WORKER_FN void ping_pong_by_thread(const struct ping_pong_arguments *in, enum form form)
{
    int status = FERRY_OK;
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < in->rounds && status == FERRY_OK; i++) {
        const uint64_t round = in->first_round + i;
        if (in->role == PING_SECOND) {
            status = receive_round(in, round, &wrong);
            status = status == FERRY_OK ? send_round(in, form, round) : status;
        } else {
            worker_pause(in->gap_ns + i * in->gap_step_ns);
            const uint64_t start = ferry_now_ns();
            status = send_round(in, form, round);
            status = status == FERRY_OK ? receive_round(in, round, &wrong) : status;
            in->round_trips_ns[i] = ferry_now_ns() - start;
        }
        /* The next round rewrites the put's source. This comes after the timed part. */
        if (form == FORM_PUT && status == FERRY_OK)
            status = ferry_flush(&in->port);
    }
    *in->wrong = wrong;
    *in->status = status;
}

/* Each form has a loop of its own, so that none pays for the others' registers. */
NARROW_KERNEL(ping_pong, 1)
{
    if (in->bytes == 0)
        ping_pong_by_thread(in, FORM_SIGNAL);
    else if (in->bytes <= 8)
        ping_pong_by_thread(in, FORM_INLINE);
    else
        ping_pong_by_thread(in, FORM_PUT);
}

/* The call begins with a barrier, so the crew waits there for its first thread, and sees the stamps. */
WORKER_FN int send_by_crew(const struct ping_pong_arguments *in, bool by_block, bool leads, uint64_t round)
{
    if (leads)
        in->base[0] = in->base[in->bytes - 1] = (unsigned char)ping_stamp(round);
    return by_block ? ferry_put_signal_block(&in->port, in->data, in->half, in->data, 0, in->bytes)
                    : ferry_put_signal_warp(&in->port, in->data, in->half, in->data, 0, in->bytes);
}

/*
 * Only the first thread waits and flushes. After a failure of its own it just goes on posting, since telling
 * the others would add a barrier to every round.
 */
WORKER_FN void ping_pong_by_crew(const struct ping_pong_arguments *in, bool by_block, bool leads)
{
    const bool answers = in->role == PING_SECOND;
    int posted = FERRY_OK, waited = FERRY_OK;
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < in->rounds && posted == FERRY_OK; i++) {
        const uint64_t round = in->first_round + i;
        const bool waits = leads && waited == FERRY_OK;
        if (waits && answers)
            waited = receive_round(in, round, &wrong);
        worker_pause(waits && !answers ? in->gap_ns : 0);
        const uint64_t start = answers ? 0 : ferry_now_ns();
        posted = send_by_crew(in, by_block, leads, round);
        if (waits && !answers && posted == FERRY_OK) {
            waited = receive_round(in, round, &wrong);
            in->round_trips_ns[i] = ferry_now_ns() - start;
        }
        if (leads && waited == FERRY_OK && posted == FERRY_OK)
            waited = ferry_flush(&in->port);
    }
    if (leads) {
        *in->wrong = wrong;
        *in->status = waited == FERRY_OK ? posted : waited;
    }
}

NARROW_KERNEL(warp_ping_pong, WARP_THREADS)
{
    ping_pong_by_crew(&in->pingpong, false, self.id == 0);
}

NARROW_KERNEL(block_ping_pong, BLOCK_THREADS)
{
    ping_pong_by_crew(&in->pingpong, true, self.id == 0);
}
