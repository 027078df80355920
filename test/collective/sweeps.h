/* Sweeps of checked calls that are valid for any ranks and islands. All are collective. */
#ifndef FERRY_TEST_SWEEPS_H
#define FERRY_TEST_SWEEPS_H

#include "test/collective/batch.h"

/* A count that takes one block three rounds, and is not a multiple of any unit. */
enum { SEVERAL_ROUNDS = 1200007 };

/* Every type, reduction and algorithm of an allreduce. */
void sweep_arithmetic(struct fixture *fixture);

/* An allreduce's counts, alignments and kinds of buffer. */
void sweep_layouts(struct fixture *fixture);

void sweep_other_collectives(struct fixture *fixture);
void sweep_transfers(struct fixture *fixture);

/* Both are for three ranks, and for transfers that are long enough to have stripes. */
void sweep_long_transfers(struct fixture *fixture);
void check_long_transfers_survive_an_abort(const struct rank *rank);

/* One call of each kind, for set-ups that are too slow for a full sweep. */
void sweep_briefly(struct fixture *fixture, size_t count);

/*
 * Not collective. Gives the call buffer layout `turn % LAYOUTS`. The first two layouts skip the scratch
 * buffer.
 */
enum { LAYOUTS = 11 };
struct test_call with_layout(struct test_call test, size_t turn);

#endif
