#include "transport/mapped/copy_engine.h"

#include "base/shortage.h"

int ferry_copy_engine_copy(struct ferry_stream *stream, void *to, const void *from, size_t bytes)
{
    int status;
    FERRY_RETRY(status, ferry_stream_copy(stream, to, from, bytes));
    return status;
}

int ferry_copy_engine_store(struct ferry_stream *stream, const struct ferry_store *stores, unsigned count)
{
    int status;
    FERRY_RETRY(status, ferry_stream_store(stream, stores, count));
    return status;
}

static void *address(uint64_t number)
{
    return (void *)(uintptr_t)number;
}

static int copy_strided(struct ferry_stream *stream, const struct ferry_copy_entry *entry)
{
    const ferry_strides strides = {entry[1].bytes, entry[1].to, entry[1].from};
    /* The driver refuses some strides, and then has done nothing. */
    if (ferry_stream_copy_strided(stream, address(entry->to), address(entry->from), entry->bytes, strides) ==
        FERRY_OK)
        return FERRY_OK;
    int status = FERRY_OK;
    for (uint64_t i = 0; i < strides.blocks && status == FERRY_OK; i++)
        status = ferry_copy_engine_copy(stream, address(entry->to + i * strides.to_stride),
                                        address(entry->from + i * strides.from_stride), entry->bytes);
    return status;
}

int ferry_copy_engine_submit(struct ferry_stream *stream, const struct ferry_batch *batch, uint32_t done)
{
    const struct ferry_copy_entry *first = ferry_entry_of_piece(batch->entries, batch->header.entries, done);
    const struct ferry_copy_entry *end = batch->entries + batch->header.entries + batch->header.signals;
    int status = FERRY_OK;
    for (const struct ferry_copy_entry *entry = first; entry < end && status == FERRY_OK;) {
        struct ferry_store stores[FERRY_MAX_STORES];
        unsigned count = 0;
        for (; entry < end && entry->form.takes_stream_store && count < FERRY_MAX_STORES; entry++)
            stores[count++] = (struct ferry_store){address(entry->to), entry->from, entry->bytes};
        if (count > 0) {
            status = ferry_copy_engine_store(stream, stores, count);
        } else if (entry->form.kind == FERRY_ENTRY_STRIDED) {
            status = copy_strided(stream, entry);
            entry += 2;
        } else {
            const void *from = entry->form.kind == FERRY_ENTRY_COPY ? address(entry->from) : &entry->from;
            status = ferry_copy_engine_copy(stream, address(entry->to), from, entry->bytes);
            entry++;
        }
    }
    return status;
}
