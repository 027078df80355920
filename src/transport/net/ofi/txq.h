/* The poster's end of a link: the iface's worker takes its ops from a submit queue, and keeps batches in
 * flight. */
#ifndef FERRY_TRANSPORT_NET_OFI_TXQ_H
#define FERRY_TRANSPORT_NET_OFI_TXQ_H

#include "transport/net/ofi/batch.h"

struct ferry_ofi_lane {
    struct ferry_submit_queue submit_queue; /* first, so that it leads back here */
    struct ferry_ofi_mailbox mailbox;
    struct ferry_ofi_route route;
    int rank;
    /* These two are here since the worker may need them after the link has gone. */
    struct ferry_ofi_address address;
    struct ferry_ofi_peer_key beacon_key;
    struct ferry_deferred_call ending;
    uint64_t sent, done; /* batches */
    uint64_t failed_ns;
    bool has_reported; /* its failure, which the proxy may be reading */
    bool has_parted;   /* from its passive endpoint */
    struct ferry_ofi_lane *next, **place;
    struct ferry_ofi_batch batches[FERRY_OFI_SLOTS];
    struct ferry_ofi_scratch scratches[FERRY_OFI_SLOTS];
};

/* The worker frees it later, so the second does not wait. */
int ferry_ofi_lane_create(struct ferry_ofi_iface *iface, int rank, struct ferry_ofi_lane **lane);
void ferry_ofi_lane_destroy(struct ferry_ofi_lane *lane);

/* Before its first op. */
int ferry_ofi_lane_direct(struct ferry_ofi_lane *lane, const struct ferry_ofi_address *address,
                          struct ferry_token passive_ep, bool wakes_target);

/* Fails all lanes, and shuts the iface's endpoint. */
void ferry_ofi_lanes_stop(struct ferry_ofi_iface *iface);

#endif
