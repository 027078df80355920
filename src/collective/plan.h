/* Checking a call, and working out its job. Nothing here depends on the rank, apart from the buffers. */
#ifndef FERRY_COLLECTIVE_PLAN_H
#define FERRY_COLLECTIVE_PLAN_H

#include "collective/coll.h"

struct ferry_span_of_call {
    const char *data;
    uint64_t bytes;
};

struct ferry_plan {
    struct ferry_coll_job job;
    enum ferry_algorithm algorithm;
    uint32_t blocks, threads;
    bool copies_by_pipes;                    /* after the job, which then has no bytes */
    struct ferry_span_of_call input, output; /* that this rank uses; no bytes if they need no check */
};

int ferry_plan_make(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan);

#endif
