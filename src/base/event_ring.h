/* The latest records of one size, in memory that is taken once. It has no lock of its own. */
#ifndef FERRY_BASE_EVENT_RING_H
#define FERRY_BASE_EVENT_RING_H

#include <stddef.h>
#include <stdint.h>

struct ferry_journal {
    char *records;     /* NULL for none */
    uint64_t capacity; /* a power of two */
    uint64_t written;
};

/* Its pages are touched now, so that a writer never waits for one. ferry_journal_destroy() releases it. */
int ferry_journal_create(uint64_t capacity, size_t record_bytes, struct ferry_journal *journal);
void ferry_journal_destroy(struct ferry_journal *journal);

/* The number of the oldest record that has not been overwritten. */
static inline uint64_t ferry_journal_oldest(const struct ferry_journal *journal)
{
    return journal->written > journal->capacity ? journal->written - journal->capacity : 0;
}

static inline void *ferry_journal_at(const struct ferry_journal *journal, uint64_t number,
                                     size_t record_bytes)
{
    return journal->records + (number & (journal->capacity - 1)) * record_bytes;
}

#define FERRY_JOURNAL_NEXT(journal, type) \
    ((type *)ferry_journal_at(journal, (journal)->written++, sizeof(type)))

#endif
