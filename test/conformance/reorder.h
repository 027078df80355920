/*
 * A test transport that behaves like the worst permitted network. It accepts few ops at a time, moves an op's
 * bytes only on completion, and completes late and in reverse or random order. A test can make it withhold
 * completions, or fail.
 */
#ifndef FERRY_TEST_REORDER_H
#define FERRY_TEST_REORDER_H

enum reorder_mode { REORDER_RANDOM, REORDER_REVERSE, REORDER_WITHHOLD, REORDER_FAIL };

struct reorder_link;

void reorder_register(void);

/* The connection that this thread's last channel made. */
struct reorder_link *reorder_newest_link(void);
void reorder_set_mode(struct reorder_link *link, enum reorder_mode mode);

/* How many ops have completed while an older one was still in flight. */
unsigned reorder_out_of_order_count(struct reorder_link *link);

#endif
