/* Telling peers of a failure while the process is short of memory or descriptors, so that none hangs. */
#ifndef FERRY_BASE_SHORTAGE_H
#define FERRY_BASE_SHORTAGE_H

#include <stdbool.h>
#include <stddef.h>

enum { FERRY_EMERGENCY_BLOCKS = 64, FERRY_EMERGENCY_BLOCK_BYTES = 17 << 10 };

/* malloc(), or else a block of a static emergency pool. ferry_emergency_free() releases either. */
void *ferry_emergency_alloc(size_t bytes);
void ferry_emergency_free(void *block);

/* Whether the last call failed for want of memory or descriptors, and not because of what it asked. */
bool ferry_errno_is_shortage(void);

/*
 * For a step whose failure nobody could be told of. Returns true, after a short pause, if `status` may be a
 * shortage and the step is worth another try. `tries` starts at 0.
 */
bool ferry_should_retry(int status, unsigned *tries);

/* Leaves in `status` what `step` returns at its last try. */
#define FERRY_RETRY(status, step)                                              \
    for (unsigned tries_ = 0; ferry_should_retry((status) = (step), &tries_);) \
    continue

#endif
