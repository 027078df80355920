#include "base/event_ring.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

int ferry_journal_create(uint64_t capacity, size_t record_bytes, struct ferry_journal *journal)
{
    *journal = (struct ferry_journal){malloc(capacity * record_bytes), capacity, 0};
    if (!journal->records)
        return ferry_fail_memory("a trace (FERRY_TRACE_EVENTS)");
    explicit_bzero(journal->records, capacity * record_bytes);
    return FERRY_OK;
}

void ferry_journal_destroy(struct ferry_journal *journal)
{
    free(journal->records);
    *journal = (struct ferry_journal){NULL, 0, 0};
}
