/*
 * Where a rank lives: choosing its GPU, NUMA node, transports and sockets, and seeing whom it shares them
 * with.
 */
#ifndef FERRY_CORE_MEMBER_H
#define FERRY_CORE_MEMBER_H

#include "core/comm.h"

/* Every member's `site.node` is known. Fills in the rest of this rank's own entry. */
int ferry_member_settle(ferry_comm *comm);

/* Every entry is known. Works out who shares what, and warns of what will be slow. */
void ferry_member_meet_neighbours(ferry_comm *comm);

/* What this rank lends to its transports. */
struct ferry_transport_host ferry_member_host(const ferry_comm *comm);

#endif
