/*
 * What a staging initiator and a staging target tell each other. The command ring lies in the staging
 * target's memory: the staging initiator puts commands there and gets the answer, so the staging target's
 * rank needs no connection of its own. A change needs a new protocol version.
 */
#ifndef FERRY_PROXY_STAGING_COMMANDS_H
#define FERRY_PROXY_STAGING_COMMANDS_H

#include <stdalign.h>

#include "transport/transport.h"

enum { FERRY_STAGING_CMDS = 512 };

/* A copy between the staging area and a region of the staging target's rank, or a value for the region. */
struct ferry_staging_cmd {
    alignas(64) uint32_t kind; /* FERRY_OP_PUT is towards the region */
    uint32_t region;
    uint64_t offset, stride; /* in the region */
    uint64_t place;          /* in the area, where the blocks are packed */
    uint64_t bytes, blocks, value;
};

/* The answer counts the commands that are done, above a byte of error bits. */
enum { FERRY_ANSWER_FAILED = 1, FERRY_ANSWER_STALL = 2, FERRY_ANSWER_SHIFT = 8 };

struct ferry_cmd_ring {
    alignas(64) uint64_t posted; /* commands, since the start */
    alignas(64) uint64_t answer;
    alignas(64) struct ferry_error failure; /* from then on, commands count as done and do nothing */
    struct ferry_error stall;               /* the last; each adds FERRY_ANSWER_STALL to the error bits */
    struct ferry_staging_cmd cmds[FERRY_STAGING_CMDS];
};

#endif
