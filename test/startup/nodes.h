/*
 * Runs a job on two nodes, which are network namespaces. Rank 1 has one to itself, and the others share the
 * case's.
 */
#ifndef FERRY_TEST_STARTUP_NODES_H
#define FERRY_TEST_STARTUP_NODES_H

#include "test/startup/job.h"

/* As job_run_processes(), or skips the case. Ferry is left to prefer the link to loopback by itself. */
void nodes_run(int size, void (*body)(int rank));

/* Every rank calls it first. It links the interface wire0, at 192.0.2.1, to rank 1's wire1, at 192.0.2.2. */
void nodes_enter(int rank);

/* Every rank may call it next. It adds a second link, data0 to data1, and names it in FERRY_NIC. */
void nodes_add_data_link(int rank);

/* Runs a command on the caller's node, and checks that it succeeds. */
__attribute__((format(printf, 1, 2))) void nodes_shell(const char *format, ...);

/* Brings an interface on the caller's node up or down. */
void nodes_set_link(const char *name, bool is_up);

/* Limits an interface on the caller's node to 100 Mbit/s, so that data queues up in the sending socket. */
void nodes_slow_down(const char *name);

#endif
