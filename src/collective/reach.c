#include "collective/reach.h"

#include <stdlib.h>
#include <unistd.h>

#include "device/gpu.h"

struct ferry_pages {
    uintptr_t begin, end;
};

int ferry_pins_note(const ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes)
{
    enum ferry_residence residence = FERRY_RESIDES_PAGEABLE;
    int status =
        bytes > 0 && coll->gpu >= 0 ? ferry_gpu_find_residence(coll->gpu, data, &residence) : FERRY_OK;
    if (status != FERRY_OK || bytes == 0)
        return status;
    if (!ferry_coll_is_on_gpu(coll) && residence == FERRY_RESIDES_ON_GPU)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%p is GPU memory, but the side is FERRY_SIDE_HOST", data);
    if (!ferry_coll_is_on_gpu(coll) || residence != FERRY_RESIDES_PAGEABLE)
        return FERRY_OK;
    struct ferry_pages *grown = realloc(pins->pages, (pins->count + 1) * sizeof(*grown));
    if (!grown)
        return ferry_fail_memory("a collective call");
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    pins->pages = grown;
    grown[pins->count++] =
        (struct ferry_pages){(uintptr_t)data / page * page, ferry_round_up((uintptr_t)data + bytes, page)};
    return FERRY_OK;
}

static int compare(const void *one, const void *other)
{
    const uintptr_t a = ((const struct ferry_pages *)one)->begin;
    const uintptr_t b = ((const struct ferry_pages *)other)->begin;
    return (a > b) - (a < b);
}

/* The driver pins no page twice. */
static void join_overlapping(struct ferry_pins *pins)
{
    struct ferry_pages *last = pins->pages;
    qsort(pins->pages, pins->count, sizeof(*pins->pages), compare);
    for (const struct ferry_pages *next = last + 1; next < pins->pages + pins->count; next++) {
        if (next->begin >= last->end)
            *++last = *next;
        else if (next->end > last->end)
            last->end = next->end;
    }
    pins->count = (size_t)(last - pins->pages) + 1;
}

int ferry_pins_take(const ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream)
{
    bool is_capturing = false;
    if (pins->count == 0)
        return FERRY_OK;
    int status = ferry_stream_is_capturing(coll->gpu, stream, &is_capturing);
    if (status != FERRY_OK || is_capturing)
        return is_capturing
                   ? ferry_fail(FERRY_ERR_UNSUPPORTED, "a call on pageable memory cannot be captured")
                   : status;
    for (join_overlapping(pins); pins->pinned < pins->count; pins->pinned++) {
        const struct ferry_pages pages = pins->pages[pins->pinned];
        if (ferry_gpu_pin(coll->gpu, (void *)pages.begin, pages.end - pages.begin) != FERRY_OK)
            return ferry_fail(FERRY_ERR_ARGUMENT,
                              "a kernel cannot reach the memory at %p, nor can it be pinned: %s",
                              (void *)pages.begin, ferry_last_error());
    }
    return FERRY_OK;
}

int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status)
{
    if (!pins->pages)
        return status;
    struct ferry_outcome outcome = {FERRY_OK, ""};
    ferry_outcome_keep(&outcome, status);
    /* The kernel has deadlines of its own. */
    if (pins->pinned == pins->count)
        ferry_outcome_keep(&outcome,
                           ferry_stream_wait(coll->gpu, (struct ferry_stream *)stream, FERRY_FOREVER));
    ferry_outcome_keep(&outcome, ferry_coll_status(coll));
    while (pins->pinned > 0)
        ferry_gpu_unpin(coll->gpu, (void *)pins->pages[--pins->pinned].begin);
    free(pins->pages);
    return ferry_outcome_raise(&outcome);
}
