/*
 * The short way for the commonest work. Puts that follow one in the FIFO, on its channel and between its
 * regions, need only their ranges checked, and go to the transport as one op.
 */
#ifndef FERRY_PROXY_RUN_H
#define FERRY_PROXY_RUN_H

#include "proxy/tables.h"

/* The ring's trigger has just been taken. Takes the run that follows it, if any. Returns the number of
 * triggers. */
unsigned ferry_run_take(struct ferry_proxy_channel *channel, struct ferry_ring *ring);

#endif
