/*
 * The steps that a pair runs, and what its memory must hold afterwards. A region is a source followed by a
 * destination.
 */
#ifndef FERRY_CHECK_SCRIPT_H
#define FERRY_CHECK_SCRIPT_H

#include "tools/check/kernel.h"

enum { TIMED_BYTES = 4 << 20, SOURCE_BYTES = TIMED_BYTES + (64 << 10), REGION_BYTES = 14 << 20 };

/* The seeds make each rank's source unlike any other. */
struct seeds {
    uint64_t own, peers;
};

void script_write(struct script *script, struct seeds seeds, bool with_memory_channel);

/* Fills REGION_BYTES as they are before the script. */
void script_fill(unsigned char *bytes, uint64_t seed);

const char *script_step_name(unsigned step);

/* Whether a copy of the region is as the finished script must leave it. If not, `fault` says where. */
bool script_verify(const struct script *script, struct seeds seeds, const unsigned char *bytes, char *fault,
                   size_t capacity);

#endif
