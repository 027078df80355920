/*
 * Runs a test's ranks on this machine. Every case starts with no launcher's variables, with settings for no
 * GPU, loopback sockets and a quiet log, and with a timeout far longer than any case needs.
 */
#ifndef FERRY_TEST_STARTUP_JOB_H
#define FERRY_TEST_STARTUP_JOB_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/device.h>

#include "test/support/check.h"

enum { JOB_MAX_RANKS = 24, JOB_TIMEOUT_MS = 60000 };

extern int job_size;

/* Both return once every rank has, and fail the case as soon as one rank fails. */
void job_run_processes(int size, void (*body)(int rank));
void job_run_threads(int size, void (*body)(int rank));

/* A barrier and an allgather that do not use Ferry. The context is a pointer to the rank. */
void job_sync(void);
int job_allgather(void *rank, const void *mine, void *all, size_t bytes);

/* The process of rank `wanted`. Every rank calls it. */
pid_t job_pid_of(int rank, int wanted);

/* Rank 0 makes an id, and all return it. */
ferry_id job_share_id(int rank);

/* A communicator of all the ranks. */
ferry_comm *job_join(int rank);

/* Each rank signals the next over a new channel, and waits for the signal of the previous one. */
void signal_round_the_ring(ferry_comm *comm);

/* Checks that the communicator has the job's ranks, and that a message and a signal go round them. */
void job_exercise(ferry_comm *comm, int rank);

/* The same, and then destroys it. */
void job_finish(ferry_comm *comm, int rank);

/* A loopback port that is bound and not listening: Ferry can listen there, and it is given to nobody else. */
struct port {
    int fd; /* -1 if the machine lacks the family */
    int number;
    char address[64];
};

struct port port_reserve(int family);

void set_number(const char *variable, long value);

/* Calls `body` with an empty HOME, and checks that it leaves nothing there but a key file. */
void job_use_new_home(void (*body)(void));

/* Collects what is written to a descriptor, by children too. The text is good until the next capture. */
void capture_begin(int fd);
const char *capture_end(void);

int occurrences(const char *text, const char *words);

#endif
