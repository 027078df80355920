/*
 * Where the ranks of a job on several nodes listen for each other. A rank begins with all of its addresses
 * that may work. If those that have reached rank 0 turn out to reach each other, it closes the rest.
 */
#ifndef FERRY_CORE_COMM_ADDRESSES_H
#define FERRY_CORE_COMM_ADDRESSES_H

#include "core/comm/lifecycle.h"

/* Notes which address has carried the rendezvous, once every rank's node is known. */
void ferry_addresses_learn(ferry_comm *comm, struct ferry_oob *rendezvous);

/* Opens this rank's TCP listeners, and puts them in its peer info. `parent` may be NULL. */
int ferry_addresses_listen(ferry_comm *comm, const ferry_comm *parent);

/* Those by which this rank connects to the peer. */
struct ferry_address_list ferry_addresses_of(const ferry_comm *comm, int peer);

/*
 * The first collective step on the new control sockets. `status` is returned as it is if no rank has a choice
 * of addresses; otherwise the ranks agree on it, and `has_agreed` is set.
 */
int ferry_addresses_settle(ferry_comm *comm, int status, bool *has_agreed);

#endif
