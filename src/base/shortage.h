/* Getting the word out while the process is short of memory or descriptors, so that no peer waits in vain. */
#ifndef FERRY_BASE_SHORTAGE_H
#define FERRY_BASE_SHORTAGE_H

#include <stdbool.h>
#include <stddef.h>

enum { FERRY_RESERVE_BLOCKS = 64, FERRY_RESERVE_BLOCK_BYTES = 17 << 10 };

/* malloc(), or else a block of the process's reserve if it fits. ferry_reserve_free() releases either. */
void *ferry_reserve_alloc(size_t bytes);
void ferry_reserve_free(void *block);

/* Whether the last call failed for want of memory or descriptors, and not because of what it asked. */
bool ferry_errno_is_shortage(void);

/*
 * For a step whose failure nobody could be told of. Returns true, after a short pause, if `status` may be a
 * shortage and the step is worth another try. `tries` starts at 0.
 */
bool ferry_shortage_may_pass(int status, unsigned *tries);

#endif
