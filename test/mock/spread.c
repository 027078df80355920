/*
 * Runs the copy kernel's own multicast code on the CPU, with models of its loads and multimem instructions.
 */
#include <string.h>

#include <ferry/types.h>

#include "test/mock/memory.h"
#include "test/mock/mock.h"
#include "test/mock/streams.h"

#define SPREAD_FN static

/* Few, and no power of two, so that every loop over the crew goes round unevenly. */
enum { CREW = 7 };

/* Under the lock. */
static CUcontext running_in;
static struct targets targets;

static ferry_vector load_vector(uint64_t from)
{
    ferry_vector value;
    gpu_load(running_in, &value, from, sizeof(value));
    return value;
}

static uint32_t load_word(uint64_t from)
{
    uint32_t value;
    gpu_load(running_in, &value, from, sizeof(value));
    return value;
}

static uint32_t load_byte(uint64_t from)
{
    uint8_t value;
    gpu_load(running_in, &value, from, sizeof(value));
    return value;
}

/* Returns its offset in the targets. */
static size_t find_targets(uint64_t to, size_t bytes)
{
    if (to % bytes != 0)
        violation("a multimem instruction of %zu bytes names %#llx, which is not aligned", bytes,
                  (CUdeviceptr)to);
    if (to < targets.begin || to >= targets.end) {
        targets_drop(&targets);
        targets = targets_find(running_in, to);
    }
    return to - targets.begin;
}

static void spread_vector(uint64_t to, ferry_vector value)
{
    const size_t offset = find_targets(to, sizeof(value));
    for (unsigned i = 0; i < targets.count; i++)
        memcpy(targets.data[i] + offset, &value, sizeof(value));
}

static void spread_pair(uint64_t to, uint64_t value)
{
    const size_t offset = find_targets(to, sizeof(value));
    for (unsigned i = 0; i < targets.count; i++)
        atomic_store((_Atomic uint64_t *)(targets.data[i] + offset), value);
}

static void spread_bits(uint64_t to, uint32_t value, uint32_t mask)
{
    const size_t offset = find_targets(to, sizeof(value));
    for (unsigned i = 0; i < targets.count; i++) {
        atomic_fetch_and((_Atomic uint32_t *)(targets.data[i] + offset), value | ~mask);
        atomic_fetch_or((_Atomic uint32_t *)(targets.data[i] + offset), value & mask);
    }
}

#include "device/spread_list.h"

void gpu_spread(CUcontext context, const struct ferry_copy_entry *entry, uint32_t piece)
{
    running_in = context;
    for (uint32_t member = CREW; member-- > 0;)
        spread_piece((ferry_crew){member, CREW}, entry, piece);
    targets_drop(&targets);
}

bool mock_multicast_store(void *address, unsigned long long value)
{
    pthread_mutex_lock(&lock);
    running_in = current();
    if (!running_in)
        violation("mock_multicast_store: the thread has no context");
    spread_pair((uintptr_t)address, value);
    targets_drop(&targets);
    const bool has_faulted = running_in->has_faulted;
    pthread_mutex_unlock(&lock);
    return !has_faulted;
}
