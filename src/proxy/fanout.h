/*
 * The multicast transport. A team's channel is a *head*, which is a channel to this rank itself, and a *leg*
 * to each member. With multicast the head stores the data, and signals and flushes go down the legs once that
 * has landed. Without it, each trigger is queued on every leg. All of it runs under the proxy's lock.
 */
#ifndef FERRY_PROXY_FANOUT_H
#define FERRY_PROXY_FANOUT_H

#include "proxy/proxy.h"

enum { FERRY_FAN_FOLLOWERS = 64 };

/* What goes down the legs when the head has reached a position. */
struct ferry_follower {
    uint64_t position, signals;
    bool flushes;
};

struct ferry_fan {
    struct ferry_proxy_channel *head, **legs;
    unsigned size, own;            /* the members, and this rank among them */
    const struct ferry_ring *ring; /* NULL once it is being closed. The head has none. */
    uint32_t region;               /* of the team's buffers */
    struct ferry_window multicast; /* usable if there is one */

    /* The proxy's own. */
    struct ferry_fan *next;
    bool is_due; /* for ferry_fans_advance() */
    bool has_fanned_out, is_flushing;
    unsigned legs_served;   /* with the trigger that is being taken */
    unsigned legs_followed; /* by the first follower */
    unsigned first_follower, follower_count;
    struct ferry_follower followers[FERRY_FAN_FOLLOWERS];
    uint64_t last_flush;
    struct ferry_outcome failure;
};

/* Hands its channels' endings to it, until ferry_fan_remove(). That may be called twice. */
void ferry_fan_add(struct ferry_fan *fan);
void ferry_fan_remove(struct ferry_fan *fan);

/* As ferry_intake(), for a trigger that names the head. */
bool ferry_fan_take(struct ferry_fan *fan, struct ferry_ring *ring);

/* Returns whether anything moved. */
bool ferry_fans_advance(struct ferry_lane *lane);

/* All that is still to land is queued on the legs. */
static inline bool ferry_fan_is_settled(const struct ferry_fan *fan)
{
    return !fan->head->first && fan->follower_count == 0;
}

#endif
