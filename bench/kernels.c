#include "bench/kernels.h"

/* Signals to one peer before it is the next one's turn. */
#define TURN 64

WORKER_FN int post_turn(const struct signal_peers_arguments *in, const ferry_port *found, unsigned id,
                        uint64_t count)
{
    const ferry_port port = *found;
    const uint64_t offset = id % in->slots * in->payload;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < count && status == FERRY_OK; i++)
        status = in->payload > 0
                     ? ferry_put_signal(&port, in->data, in->landing + offset, in->data, offset, in->payload)
                     : ferry_signal(&port);
    return status;
}

KERNEL(signal_peers)
{
    int status = FERRY_OK;
    uint64_t seen = 0;
    for (uint64_t done = 0; done < in->iters; done += TURN)
        for (int peer = 0; peer < (int)in->ports.ranks && status == FERRY_OK; peer += in->peer_step) {
            const ferry_port *port = ferry_port_find(&in->ports, peer, self.id % in->channels);
            if (port)
                status = post_turn(in, port, self.id, in->iters - done < TURN ? in->iters - done : TURN);
        }

    /* The last workers wait. In a grid that does not fit on the GPU at once, the others must make room. */
    const unsigned channel = self.count - 1 - self.id;
    for (int peer = 0; peer < (int)in->ports.ranks && status == FERRY_OK; peer += in->peer_step) {
        const ferry_port *port = ferry_port_find(&in->ports, peer, channel);
        if (!port)
            continue;
        const uint64_t expected = in->iters * ((self.count - channel + in->channels - 1) / in->channels);
        status = ferry_wait(port, expected);
        seen += status == FERRY_OK ? expected : 0;
    }
    in->seen[self.id] = seen;
    in->statuses[self.id] = status;
}

KERNEL(find_leftovers)
{
    int status = FERRY_AGAIN;
    for (int peer = 0; peer < (int)in->ports.ranks; peer++)
        for (unsigned i = 0; i < ferry_port_count(&in->ports, peer) && status == FERRY_AGAIN; i++)
            status = ferry_poll(ferry_port_find(&in->ports, peer, i), 1);
    *in->status = status;
}

WORKER_FN int send_round(const struct ping_pong_arguments *in, uint64_t round)
{
    if (in->bytes == 0)
        return ferry_signal(&in->port);
    if (in->bytes <= 8)
        return ferry_put_inline_signal(&in->port, in->data, in->half, ping_stamp(round), in->bytes);
    in->base[0] = in->base[in->bytes - 1] = (unsigned char)ping_stamp(round);
    return ferry_put_signal(&in->port, in->data, in->half, in->data, 0, in->bytes);
}

WORKER_FN int receive_round(const struct ping_pong_arguments *in, uint64_t round, uint64_t *wrong)
{
    const unsigned char *landed = in->base + in->half;
    const unsigned char stamp = (unsigned char)ping_stamp(round);
    int status = ferry_wait(&in->port, 1);
    if (in->bytes > 0 && status == FERRY_OK)
        *wrong += (uint64_t)((landed[0] ^ stamp) | (landed[in->bytes - 1] ^ stamp)) != 0;
    return status;
}

/* The next round rewrites the put's source. This comes after the timed part. */
WORKER_FN int end_round(const struct ping_pong_arguments *in)
{
    return in->bytes > 8 ? ferry_flush(&in->port) : FERRY_OK;
}

KERNEL(ping_pong)
{
    int status = FERRY_OK;
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < in->rounds && status == FERRY_OK; i++) {
        const uint64_t round = in->first_round + i;
        if (in->role == PING_SECOND) {
            status = receive_round(in, round, &wrong);
            status = status == FERRY_OK ? send_round(in, round) : status;
        } else {
            worker_pause(in->gap_ns + i * in->gap_step_ns);
            const uint64_t start = ferry_now_ns();
            status = send_round(in, round);
            status = status == FERRY_OK ? receive_round(in, round, &wrong) : status;
            in->round_trips_ns[i] = ferry_now_ns() - start;
        }
        status = status == FERRY_OK ? end_round(in) : status;
    }
    *in->wrong = wrong;
    *in->status = status;
}

KERNEL(fill_ring)
{
    int status = FERRY_OK;
    for (uint64_t i = 0; i < in->iters && status == FERRY_OK; i++) {
        struct ferry_slot slot = {{0, self.id, i, self.id ^ i}};
        ferry_ticket ticket;
        status = ferry_fifo_post(&in->fifo, &slot, 1, &ticket);
    }
    in->statuses[self.id] = status;
}

KERNEL(bare_round_trip)
{
    uint64_t wrong = 0;
    *in->status = FERRY_OK;
    for (uint64_t i = 0; i < in->rounds; i++) {
        const uint64_t round = in->first_round + i;
        const uint64_t start = ferry_now_ns();
        if (in->source)
            in->source[0] = in->source[in->last_word] = round;
        ferry_fence_before_slot();
        ferry_far_store(in->call, round);
        for (uint64_t looks = 1; ferry_far_acquire(in->echo) != round; looks++) {
            ferry_relax(looks);
            if (looks % 1024 == 0 && ferry_now_ns() - start > in->timeout_ns) {
                *in->status = FERRY_ERR_TIMEOUT;
                return;
            }
        }
        if (in->source)
            wrong += ((in->landed[0] ^ round) | (in->landed[in->last_word] ^ round)) != 0;
        in->round_trips_ns[i] = ferry_now_ns() - start;
    }
    *in->wrong = wrong;
}
