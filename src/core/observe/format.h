/* The phrases of a hang report. Each is written without a line's end. */
#ifndef FERRY_CORE_OBSERVE_FORMAT_H
#define FERRY_CORE_OBSERVE_FORMAT_H

#include <stdio.h>

#include "core/observe/snapshot.h"

/* "has waited 3.0 s for rank 1, for 2 more signals on tag 0" */
void ferry_print_wait(FILE *out, const struct ferry_rank_wait *wait);

/* "posted 8 bytes, 1 signal; carried 8 bytes; completed nothing" */
void ferry_print_traffic(FILE *out, const ferry_channel_counters *counters);

bool ferry_rank_is_healthy(const struct ferry_rank_health *health);

/* "its proxy is stopped, and a FIFO has been full for 3.0 s" */
void ferry_print_health(FILE *out, const struct ferry_rank_health *health);

/* ---- wait_chain.c ---- */

/* Writes the waits, and for the longest of them the chain that it starts and who is at its end. */
void ferry_print_wait_chains(ferry_comm *comm, const struct ferry_snapshot *snapshot, FILE *out);

#endif
