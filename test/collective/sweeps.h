/* Sets of calls that hold for any ranks and islands. All are collective. */
#ifndef FERRY_TEST_SWEEPS_H
#define FERRY_TEST_SWEEPS_H

#include "test/collective/batch.h"

/* Three rounds of one block, and no whole number of anything. */
enum { SEVERAL_ROUNDS = 1200007 };

/* Every type, reduction and algorithm of an allreduce. */
void sweep_arithmetic(struct fixture *fixture);

/* An allreduce's counts, alignments and kinds of buffer. */
void sweep_layouts(struct fixture *fixture);

void sweep_other_collectives(struct fixture *fixture);
void sweep_transfers(struct fixture *fixture);

/* One call of each kind, for where few will have to do. */
void sweep_briefly(struct fixture *fixture, size_t count);

/* Not collective. The ways in which buffers can lie come in turn, and the first two skip the scratch. */
enum { LAYOUTS = 11 };
struct test_call laid_out(struct test_call test, size_t turn);

#endif
