/* Asking from rank to rank who waits for whom, until the one that holds them up. */
#ifndef FERRY_CORE_OBSERVE_WAIT_CHAIN_H
#define FERRY_CORE_OBSERVE_WAIT_CHAIN_H

#include <stdio.h>

#include "core/observe/snapshot.h"

/* Writes the waits, and for the longest of them the chain that it starts and who is at its end. */
void ferry_print_wait_chains(ferry_comm *comm, const struct ferry_snapshot *snapshot, FILE *out);

#endif
