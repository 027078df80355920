/* Allocates, shares and frees each kind of memory for a case. */
#include "test/conformance/memory_kinds.h"

static bool has_fabric_handles(void)
{
    void *probe = harness_memory_alloc(MEMORY_FABRIC_SEGMENTS, 1);
    if (probe)
        harness_memory_free(MEMORY_FABRIC_SEGMENTS, probe, 1);
    return probe != NULL;
}

int kind_after(int kind)
{
    if (!suite.has_gpu)
        return kind < FERRY_HOST ? FERRY_HOST : KINDS;
    return kind + 1 == MEMORY_FABRIC_SEGMENTS && !has_fabric_handles() ? kind + 2 : kind + 1;
}

unsigned char *allocate(const struct rank *rank, int kind, size_t bytes)
{
    void *memory = NULL;
    if (kind < MEMORY_KINDS)
        memory = harness_memory_alloc((enum memory_kind)kind, bytes);
    else
        CHECK_OK(ferry_alloc(rank->comm, kind == FERRY_GPU ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, bytes,
                             &memory));
    fill(memory, bytes, 0);
    return memory;
}

void deallocate(const struct rank *rank, int kind, void *memory, size_t bytes)
{
    barrier(rank);
    if (kind < MEMORY_KINDS)
        harness_memory_free((enum memory_kind)kind, memory, bytes);
    else
        CHECK_OK(ferry_free(memory));
    barrier(rank);
}

struct buffer share_kind(const struct rank *rank, int kind, size_t bytes)
{
    return share(rank, allocate(rank, kind, bytes), bytes);
}

void unshare_kind(const struct rank *rank, int kind, struct buffer buffer, size_t bytes)
{
    barrier(rank);
    CHECK_OK(ferry_region_release(buffer.region));
    deallocate(rank, kind, buffer.base, bytes);
}
