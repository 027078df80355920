/*
 * The target's end of a link: it carries out a lane's parcels and answers them. libfabric cannot shut one
 * peer out of an endpoint, so an acceptor that is dismissed asks its lane to stop, and waits until that has.
 */
#ifndef FERRY_TRANSPORT_NET_OFI_PASSIVE_EP_H
#define FERRY_TRANSPORT_NET_OFI_PASSIVE_EP_H

#include "transport/net/ofi/iface.h"

struct ferry_ofi_acceptor;

/* `lane` is the key of the lane's mailbox, and `own` gets the acceptor's. */
int ferry_ofi_acceptor_create(struct ferry_ofi_rail *rail, int rank, const struct ferry_ofi_address *address,
                              struct ferry_token lane, struct ferry_token *own,
                              struct ferry_ofi_acceptor **acceptor);

/* By force it waits for the lane, but no more than a second. */
void ferry_ofi_acceptor_destroy(struct ferry_ofi_acceptor *acceptor, bool by_force);

#endif
