/* Checking a call, and choosing its algorithm and kernel arguments. Only the buffers depend on the rank. */
#ifndef FERRY_COLLECTIVE_PLAN_H
#define FERRY_COLLECTIVE_PLAN_H

#include "collective/coll.h"

struct ferry_call_span {
    const char *data;
    uint64_t bytes;
};

struct ferry_plan {
    struct ferry_coll_args args;
    enum ferry_algorithm algorithm;
    uint32_t blocks, threads;
    bool copies_by_p2p;                   /* after the kernel, which then only compares headers */
    struct ferry_call_span input, output; /* no bytes if they need no pinning */
};

int ferry_plan_make(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan);

#endif
