/*
 * The target's end of a link: it carries out a lane's parcels and answers them. libfabric cannot shut one
 * peer out of an endpoint, so a passive endpoint that is dismissed asks its lane to stop, and waits until
 * that has.
 */
#ifndef FERRY_TRANSPORT_NET_OFI_PASSIVE_EP_H
#define FERRY_TRANSPORT_NET_OFI_PASSIVE_EP_H

#include "transport/net/ofi/iface.h"

struct ferry_ofi_passive_ep;

/* `lane` is the key of the lane's mailbox, and `own` gets the passive endpoint's. */
int ferry_ofi_passive_ep_create(struct ferry_ofi_iface *iface, int rank,
                                const struct ferry_ofi_address *address, struct ferry_token lane,
                                struct ferry_token *own, struct ferry_ofi_passive_ep **passive_ep);

/* By force it waits for the lane, but no more than a second. */
void ferry_ofi_passive_ep_destroy(struct ferry_ofi_passive_ep *passive_ep, bool by_force);

#endif
