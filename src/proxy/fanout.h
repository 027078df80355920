/*
 * The multicast transport. A team's channel is a *head*, which is a channel to this rank itself, and a
 * *member channel* to each member. With multicast the head stores the data, and signals and flushes go down
 * the member channels once that has completed. Without it, each trigger is queued on every member channel.
 * All of it runs under the proxy's lock.
 */
#ifndef FERRY_PROXY_FANOUT_H
#define FERRY_PROXY_FANOUT_H

#include "proxy/proxy.h"

enum { FERRY_FANOUT_PENDING_SIGNALS = 64 };

/* Signals or a flush for every member channel, once the head has reached `position`. */
struct ferry_pending_signal {
    uint64_t position, signals;
    bool flushes;
};

struct ferry_fanout {
    struct ferry_proxy_channel *head, **member_channels;
    unsigned size, own;             /* the members, and this rank among them */
    const struct ferry_ring *ring;  /* NULL once it is being closed. The head has none. */
    uint32_t region;                /* of the team's buffers */
    struct ferry_mapping multicast; /* usable if there is one */

    /* Private to the proxy. */
    struct ferry_fanout *next;
    bool is_due; /* for ferry_fanouts_advance() */
    bool has_fanned_out, is_flushing;
    unsigned members_served;    /* with the trigger that is being taken */
    unsigned members_signalled; /* with the first pending signal */
    unsigned first_pending, pending_count;
    struct ferry_pending_signal pending[FERRY_FANOUT_PENDING_SIGNALS];
    uint64_t last_flush;
    struct ferry_error failure;
};

/* In between, a failure of any of its channels fails them all. The second may be called twice. */
void ferry_fanout_add(struct ferry_fanout *fanout);
void ferry_fanout_remove(struct ferry_fanout *fanout);

/* As ferry_decode(), for a trigger that names the head. */
bool ferry_fanout_take(struct ferry_fanout *fanout, struct ferry_ring *ring);

/* Returns whether anything moved. */
bool ferry_fanouts_advance(struct ferry_proxy_thread *thread);

/* All outstanding work is queued on the member channels. */
static inline bool ferry_fanout_is_settled(const struct ferry_fanout *fanout)
{
    return !fanout->head->first && fanout->pending_count == 0;
}

#endif
