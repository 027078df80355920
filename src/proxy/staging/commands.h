/*
 * What a stage and a desk tell each other. The book lies in the desk's memory: the stage puts orders there
 * and gets the answer, so the desk's rank needs no connection of its own. A change needs a new protocol
 * version.
 */
#ifndef FERRY_PROXY_STAGING_COMMANDS_H
#define FERRY_PROXY_STAGING_COMMANDS_H

#include <stdalign.h>

#include "transport/transport.h"

enum { FERRY_ORDERS = 512 };

/* A copy between the staging area and a region of the desk's rank, or a value for the region. */
struct ferry_order {
    alignas(64) uint32_t kind; /* FERRY_OP_PUT is towards the region */
    uint32_t region;
    uint64_t offset, stride; /* in the region */
    uint64_t place;          /* in the area, where the blocks are packed */
    uint64_t bytes, blocks, value;
};

/* The answer counts the orders that are done, above a byte of alarms. */
enum { FERRY_ANSWER_FAILED = 1, FERRY_ANSWER_STALL = 2, FERRY_ANSWER_SHIFT = 8 };

struct ferry_order_book {
    alignas(64) uint64_t posted; /* orders, since the start */
    alignas(64) uint64_t answer;
    alignas(64) struct ferry_outcome failure; /* from then on, orders count as done and do nothing */
    struct ferry_outcome stall;               /* the last; each adds FERRY_ANSWER_STALL to the alarms */
    struct ferry_order orders[FERRY_ORDERS];
};

#endif
