/*
 * A transport that behaves as the worst network may. It has room for few ops, moves the bytes only when it
 * completes an op, completes late and in reverse or random order, and can be told to withhold or to fail.
 */
#ifndef FERRY_TEST_UNRULY_H
#define FERRY_TEST_UNRULY_H

enum unruly_mood { UNRULY_REORDER, UNRULY_REVERSE, UNRULY_WITHHOLD, UNRULY_FAIL };

struct unruly_link;

void unruly_register(void);

/* The connection that this thread's last channel made. */
struct unruly_link *unruly_newest_link(void);
void unruly_set_mood(struct unruly_link *link, enum unruly_mood mood);

/* How many ops have completed while an older one was still in flight. */
unsigned unruly_overtakings(struct unruly_link *link);

#endif
