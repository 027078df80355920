/*
 * Fails the calls of a scenario in turn, on rank 0 and on rank 1.
 *
 *   FAULTS_DEPTH  calls whose innermost so many frames agree count as one, over all scenarios of a run (2).
 *                 With `all`, every occurrence of every call fails, in every scenario.
 *   FAULTS_ONLY   only the calls whose names contain this, or the one stack with this number
 */
#ifndef FERRY_TEST_FAULTS_SWEEP_H
#define FERRY_TEST_FAULTS_SWEEP_H

#include "test/faults/run.h"

/* Before the cases are forked. */
void sweeps_prepare(void);

/* Fails the case if any run broke a rule. */
void sweep(const struct scenario *scenario);

#endif
