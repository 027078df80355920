/* The entries of an iface's address vector, and who holds them. */
#include <stdlib.h>
#include <string.h>

#include "transport/net/ofi/iface.h"

static bool is_at(const struct ferry_ofi_peer *peer, const struct ferry_ofi_address *address)
{
    return peer->address.bytes == address->bytes &&
           memcmp(peer->address.data, address->data, address->bytes) == 0;
}

static int add_peer(struct ferry_ofi_iface *iface, int rank, const struct ferry_ofi_address *address,
                    struct ferry_ofi_peer **peer)
{
    const struct ferry_ofi_endpoint *endpoint = &iface->endpoint;
    struct ferry_ofi_peer *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a peer's address");
    *made = (struct ferry_ofi_peer){.address = *address, .rank = rank, .next = iface->peers};
    const int count = fi_av_insert(endpoint->av, made->address.data, 1, &made->handle, 0, NULL);
    if (count != 1) {
        free(made);
        return ferry_ofi_fail(endpoint->provider, count < 0 ? count : -FI_EADDRNOTAVAIL,
                              "cannot take the address of rank %d on %s", rank, endpoint->nic);
    }
    *peer = iface->peers = made;
    return FERRY_OK;
}

int ferry_ofi_peer_hold(struct ferry_ofi_iface *iface, int rank, const struct ferry_ofi_address *address,
                        struct ferry_ofi_peer **peer)
{
    struct ferry_ofi_peer *held = iface->peers;
    while (held && !is_at(held, address))
        held = held->next;
    const int status = held ? FERRY_OK : add_peer(iface, rank, address, &held);
    if (status != FERRY_OK)
        return status;
    /* It has just spoken, or is a new process at an old address. */
    atomic_store(&held->lost_ns, 0);
    atomic_store(&held->is_silent, false);
    held->rank = rank;
    held->users++;
    *peer = held;
    return FERRY_OK;
}

void ferry_ofi_peer_release(struct ferry_ofi_iface *iface, struct ferry_ofi_peer *peer)
{
    struct ferry_ofi_peer **place = &iface->peers;
    /* EFA numbers the messages to each entry, so a new one is out of step with a peer that kept its own. */
    if (--peer->users > 0 || ferry_ofi_tier_of(iface->endpoint.provider) == FERRY_OFI_HARDWARE)
        return;
    while (*place != peer)
        place = &(*place)->next;
    *place = peer->next;
    if (iface->endpoint.handle)
        fi_av_remove(iface->endpoint.av, &peer->handle, 1, 0);
    free(peer);
}
