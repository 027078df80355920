#include "base/shortage.h"

#include <errno.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"

#define PAUSE_NS (2 * FERRY_MS)

enum { MOST_TRIES = 5 };

/* It takes no memory until it is used. */
static alignas(max_align_t) char blocks[FERRY_EMERGENCY_BLOCKS][FERRY_EMERGENCY_BLOCK_BYTES];
static atomic_bool is_taken[FERRY_EMERGENCY_BLOCKS];

void *ferry_emergency_alloc(size_t bytes)
{
    void *block = malloc(bytes);
    for (int i = 0; !block && bytes <= sizeof(blocks[0]) && i < FERRY_EMERGENCY_BLOCKS; i++)
        block = atomic_exchange(&is_taken[i], true) ? NULL : blocks[i];
    return block;
}

void ferry_emergency_free(void *block)
{
    const uintptr_t offset = (uintptr_t)block - (uintptr_t)blocks;
    if (offset < sizeof(blocks))
        atomic_store(&is_taken[offset / sizeof(blocks[0])], false);
    else
        free(block);
}

bool ferry_errno_is_shortage(void)
{
    return errno == ENOMEM || errno == ENOBUFS || errno == EMFILE || errno == ENFILE;
}

bool ferry_should_retry(int status, unsigned *tries)
{
    if ((status != FERRY_ERR_MEMORY && status != FERRY_ERR_SYSTEM) || ++*tries >= MOST_TRIES)
        return false;
    ferry_sleep(PAUSE_NS << (*tries - 1));
    return true;
}
