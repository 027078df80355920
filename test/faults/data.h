/*
 * The data that the scenarios' ranks exchange, in host or GPU memory. No fault is injected into these calls.
 */
#ifndef FERRY_TEST_FAULTS_DATA_H
#define FERRY_TEST_FAULTS_DATA_H

#include "harness/memory.h"
#include "test/faults/run.h"

/* A buffer has two halves: the first is sent to the second. */
enum { HALF = 5000, BUFFER_BYTES = 2 * HALF };

bool has_gpu(const struct rank *rank);

/* On the GPU, if the rank has one. */
enum ferry_memory_kind usual_kind(const struct rank *rank);

void *foreign_alloc(enum memory_kind kind);
void foreign_free(enum memory_kind kind, void *buffer);

/* Both do nothing once a step has failed. The first also clears the second half. */
void data_fill(const struct rank *rank, void *buffer);
void data_check(const struct rank *rank, const void *buffer, int sender);

/* Sets ferry_last_error() for the status of a call of <ferry/device.h>, and returns that status. */
int explained(ferry_channel *channel, int status);

#endif
