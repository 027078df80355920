/* The kinds of memory that a case can iterate over: the harness's, followed by ferry_alloc's. */
#ifndef FERRY_TEST_KINDS_H
#define FERRY_TEST_KINDS_H

#include "test/conformance/ranks.h"

enum { FERRY_HOST = MEMORY_KINDS, FERRY_GPU, KINDS };

/* The next kind that this rank can allocate, or KINDS. */
int kind_after(int kind);

#define FOR_EACH_KIND(kind) for (int(kind) = MEMORY_PAGEABLE; (kind) < KINDS; (kind) = kind_after(kind))

static inline bool is_on_host(int kind)
{
    return kind == MEMORY_PAGEABLE || kind == MEMORY_PINNED || kind == FERRY_HOST;
}

/* Zeroed. */
unsigned char *allocate(const struct rank *rank, int kind, size_t bytes);

/* Collective. Every rank has released its regions there, and no kernel is running. */
void deallocate(const struct rank *rank, int kind, void *memory, size_t bytes);

/* Collective: all of the above, for a whole region. */
struct buffer share_kind(const struct rank *rank, int kind, size_t bytes);
void unshare_kind(const struct rank *rank, int kind, struct buffer buffer, size_t bytes);

#endif
