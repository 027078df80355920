#include "collective/reach.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "device/gpu.h"

/* The driver pins no page twice, and buffers of several calls and ranks may share one. So pins are counted.
 */
struct ferry_pin {
    uintptr_t begin, end;
    size_t holders;
    int gpu;
    struct ferry_pin *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_pin *all_pins; /* in the order of their addresses */

/* These are called under the lock. The link to the first pin that ends behind `address`. */
static struct ferry_pin **link_at(uintptr_t address)
{
    struct ferry_pin **link = &all_pins;
    while (*link && (*link)->end <= address)
        link = &(*link)->next;
    return link;
}

static int insert_pin(int gpu, struct ferry_pin **link, uintptr_t begin, uintptr_t end)
{
    struct ferry_pin *pin = malloc(sizeof(*pin));
    if (!pin)
        return ferry_fail_memory("a collective call");
    *pin = (struct ferry_pin){begin, *link && (*link)->begin < end ? (*link)->begin : end, 0, gpu, *link};
    if (ferry_gpu_pin(gpu, (void *)begin, pin->end - begin) != FERRY_OK) {
        free(pin);
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "a kernel cannot reach the memory at %p, nor can it be pinned: %s", (void *)begin,
                          ferry_last_error());
    }
    *link = pin;
    return FERRY_OK;
}

static int hold_pages(int gpu, struct ferry_pins *pins, uintptr_t begin, uintptr_t end)
{
    while (begin < end) {
        struct ferry_pin **link = link_at(begin);
        struct ferry_pin **grown = realloc(pins->held, (pins->count + 1) * sizeof(struct ferry_pin *));
        if (!grown)
            return ferry_fail_memory("a collective call");
        pins->held = grown;
        const int status = *link && (*link)->begin <= begin ? FERRY_OK : insert_pin(gpu, link, begin, end);
        if (status != FERRY_OK)
            return status;
        (*link)->holders++;
        grown[pins->count++] = *link;
        begin = (*link)->end;
    }
    return FERRY_OK;
}

static int hold_if_pageable(int gpu, struct ferry_pins *pins, const void *data, uint64_t bytes,
                            ferry_cuda_stream stream)
{
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t begin = (uintptr_t)data / page * page;
    const struct ferry_pin *near = *link_at(begin);
    enum ferry_residence residence = FERRY_RESIDES_PAGEABLE;
    bool is_capturing = false;
    /* Asked again, since another call's pin may just have gone. */
    int status = near && near->begin <= begin ? FERRY_OK : ferry_gpu_find_residence(gpu, data, &residence);
    if (status != FERRY_OK || residence != FERRY_RESIDES_PAGEABLE)
        return status;
    status = ferry_stream_is_capturing(gpu, stream, &is_capturing);
    if (is_capturing)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a call on pageable memory cannot be captured");
    return status == FERRY_OK ? hold_pages(gpu, pins, begin, ferry_round_up((uintptr_t)data + bytes, page))
                              : status;
}

static void drop_pin(struct ferry_pin *pin)
{
    if (--pin->holders > 0)
        return;
    *link_at(pin->begin) = pin->next;
    ferry_gpu_unpin(pin->gpu, (void *)pin->begin);
    free(pin);
}

int ferry_pins_take(const ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes,
                    ferry_cuda_stream stream)
{
    enum ferry_residence residence = FERRY_RESIDES_PAGEABLE;
    if (bytes == 0 || coll->gpu < 0)
        return FERRY_OK;
    int status = ferry_gpu_find_residence(coll->gpu, data, &residence);
    if (!ferry_coll_is_on_gpu(coll) && residence == FERRY_RESIDES_ON_GPU)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%p is GPU memory, but the side is FERRY_SIDE_HOST", data);
    if (status != FERRY_OK || !ferry_coll_is_on_gpu(coll) || residence == FERRY_RESIDES_ON_GPU)
        return status;
    pthread_mutex_lock(&lock);
    status = hold_if_pageable(coll->gpu, pins, data, bytes, stream);
    pthread_mutex_unlock(&lock);
    return status;
}

int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status)
{
    if (!pins->held)
        return status;
    struct ferry_outcome outcome = {FERRY_OK, ""};
    ferry_outcome_keep(&outcome, status);
    /* The kernel has deadlines of its own. */
    if (status == FERRY_OK || coll->has_unqueued)
        ferry_outcome_keep(&outcome,
                           ferry_stream_wait(coll->gpu, (struct ferry_stream *)stream, FERRY_FOREVER));
    ferry_outcome_keep(&outcome, ferry_coll_status(coll));
    pthread_mutex_lock(&lock);
    while (pins->count > 0)
        drop_pin(pins->held[--pins->count]);
    pthread_mutex_unlock(&lock);
    free(pins->held);
    return ferry_outcome_raise(&outcome);
}
