/* The transport on one NIC: a worker, the endpoint of the best provider that works, and its peers. */
#ifndef FERRY_TRANSPORT_NET_OFI_IFACE_H
#define FERRY_TRANSPORT_NET_OFI_IFACE_H

#include "transport/net/ofi/am.h"
#include "transport/net/ofi/provider.h"
#include "transport/net/progress_thread.h"

/* An entry of the address vector, for all lanes to one endpoint and all passive endpoints of its lanes. */
struct ferry_ofi_peer {
    struct ferry_ofi_address address;
    fi_addr_t handle;
    int rank;
    unsigned users;
    _Atomic uint64_t lost_ns; /* when it was found to have exited or hung up; or 0 */
    atomic_bool is_silent;    /* it has left a dismissal unanswered, and sent nothing since */
    struct ferry_ofi_peer *next;
};

struct ferry_ofi_iface {
    struct ferry_progress_thread worker; /* first, so that it leads back here */
    struct ferry_transport_host host;
    struct ferry_error not_direct; /* why GPU memory is staged */
    uint64_t beacon;               /* what peers read to prove a link */
    struct ferry_ofi_own_key *beacon_key;

    /* The worker's. Others may read what the endpoint's opening has filled in. */
    struct ferry_ofi_endpoint endpoint;
    struct ferry_ofi_peer *peers;
    struct ferry_ofi_lane *lanes;
    struct ferry_ofi_lane
        *orphans; /* that have no link, but requests that the provider has yet to give back */
    struct ferry_ofi_post_office office;
};

/* With that provider alone, unless it is NULL. */
int ferry_ofi_iface_start(const struct ferry_transport_host *host, const char *provider,
                          struct ferry_ofi_iface **iface);
void ferry_ofi_iface_destroy(struct ferry_ofi_iface *iface);

void ferry_ofi_iface_describe(const struct ferry_ofi_iface *iface, char *text, size_t capacity);

/* The rest is for the worker. */
int ferry_ofi_iface_open_endpoint(struct ferry_ofi_iface *iface, const char *provider);
void ferry_ofi_iface_close_endpoint(struct ferry_ofi_iface *iface);

int ferry_ofi_peer_hold(struct ferry_ofi_iface *iface, int rank, const struct ferry_ofi_address *address,
                        struct ferry_ofi_peer **peer);
void ferry_ofi_peer_release(struct ferry_ofi_iface *iface, struct ferry_ofi_peer *peer);

/* From any thread that holds it. */
static inline void ferry_ofi_peer_lose(struct ferry_ofi_peer *peer)
{
    atomic_compare_exchange_strong(&peer->lost_ns, &(uint64_t){0}, ferry_now_ns());
}

#endif
