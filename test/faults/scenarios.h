/*
 * The fault injection scenarios, which use only the public API. Each frees what it creates, unless it says
 * otherwise.
 */
#ifndef FERRY_TEST_FAULTS_SCENARIOS_H
#define FERRY_TEST_FAULTS_SCENARIOS_H

#include "test/faults/run.h"

/* ---- starts.c ---- */

/* Once for a case, before its runs: reserves a port on loopback. */
void starts_prepare(void);

void start_from_allgather(struct rank *rank);
void start_from_address(struct rank *rank);
void start_from_id(struct rank *rank);
void start_from_id_made_elsewhere(struct rank *rank);
void start_from_launcher(struct rank *rank);
void start_from_launcher_across_nodes(struct rank *rank);

void send_messages(struct rank *rank);
void split(struct rank *rank);
void shrink(struct rank *rank);
void grow(struct rank *rank);

/* ---- channels.c ---- */

void use_channels(struct rank *rank);
void use_memory_channels(struct rank *rank);
void use_foreign_memory(struct rank *rank);
void use_added_peers(struct rank *rank);

/* Both leave all that they have made to the communicator's end. */
void leave_everything(struct rank *rank);
void abort_everything(struct rank *rank);

/* ---- teams.c ---- */

void use_teams(struct rank *rank);
void use_collectives(struct rank *rank);
void suspend_and_resume(struct rank *rank);

/* ---- experts.c ---- */

void use_experts(struct rank *rank);

/* ---- observing.c ---- */

void write_trace(struct rank *rank);
void report_hang(struct rank *rank);

#endif
