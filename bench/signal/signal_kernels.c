/* The kernels that send and count signals, and that look for extra ones. */
#include "bench/signal/signal_kernels.h"

/* Signals to one peer before it is the next one's turn. */
#define BURST 64

WORKER_FN int post_burst(const struct signal_peers_arguments *in, const ferry_port *found, unsigned id,
                         uint64_t count)
{
    const ferry_port port = *found;
    const uint64_t offset = id % in->slots * in->payload;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < count && status == FERRY_OK; i++)
        status = in->payload > 0 ? ferry_put_signal(&port, in->data, in->dst_offset + offset, in->data,
                                                    offset, in->payload)
                                 : ferry_signal(&port);
    return status;
}

KERNEL(signal_peers)
{
    int status = FERRY_OK;
    uint64_t seen = 0;
    for (uint64_t done = 0; done < in->iters; done += BURST)
        for (int peer = 0; peer < (int)in->ports.ranks && status == FERRY_OK; peer += in->peer_step) {
            const ferry_port *port = ferry_port_find(&in->ports, peer, self.id % in->channels);
            if (port)
                status = post_burst(in, port, self.id, in->iters - done < BURST ? in->iters - done : BURST);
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
