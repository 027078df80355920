/* Checking that the coll's side can access a call's memory, and pinning pageable memory for its kernel. */
#include "collective/coll.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "device/gpu.h"

#define CHECK_PERIOD_NS (10 * FERRY_MS)

/* The driver pins no page twice, and several calls and ranks may share one. So pins are counted. */
struct ferry_pin {
    uintptr_t begin, end;
    size_t holders;
    int gpu;
    struct ferry_pin *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_pin *all_pins; /* in the order of their addresses */

/* Returns the link to the first pin that ends after `address`. This and the next four need the lock. */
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

/* Memory that another call has pinned counts too, since that pin may go at any time. */
static int find_whether_pageable(int gpu, const void *data, bool *is_pageable)
{
    const struct ferry_pin *pin = *link_at((uintptr_t)data);
    enum ferry_residence residence = FERRY_RESIDES_PAGEABLE;
    const int status =
        pin && pin->begin <= (uintptr_t)data ? FERRY_OK : ferry_gpu_find_residence(gpu, data, &residence);
    *is_pageable = residence == FERRY_RESIDES_PAGEABLE;
    return status;
}

static void drop_pin(struct ferry_pin *pin)
{
    if (--pin->holders > 0)
        return;
    *link_at(pin->begin) = pin->next;
    ferry_gpu_unpin(pin->gpu, (void *)pin->begin);
    free(pin);
}

/*
 * A queued kernel needs its pins until it has run, so the call could not time out behind earlier work. On an
 * idle stream the kernel runs at once, and ends by its own deadlines.
 */
static int await_earlier_work(ferry_coll *coll, ferry_cuda_stream stream)
{
    const uint64_t deadline = ferry_deadline(coll->dev.scratch.timeout_ns);
    struct ferry_stream_identity identity = {0, 0};
    int status = ferry_stream_identify(coll->gpu, stream, &identity);
    if (identity.capture != 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a call on pageable memory cannot be captured");
    while (status == FERRY_OK) {
        status = ferry_stream_wait_interruptibly(coll->gpu, (struct ferry_stream *)stream,
                                                 ferry_deadline(CHECK_PERIOD_NS));
        if (status != FERRY_ERR_TIMEOUT)
            return status;
        status = ferry_coll_check_calls(coll);
        if (status == FERRY_OK && ferry_expired(deadline))
            status = ferry_coll_launched(
                coll, ferry_fail(FERRY_ERR_TIMEOUT, "a call on pageable memory waited for its stream's "
                                                    "earlier work until the deadline (FERRY_TIMEOUT_MS)"));
    }
    return status;
}

int ferry_pins_take(ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes,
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
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    bool is_pageable = false;
    pthread_mutex_lock(&lock);
    status = find_whether_pageable(coll->gpu, data, &is_pageable);
    pthread_mutex_unlock(&lock);
    if (status == FERRY_OK && is_pageable && !pins->held)
        status = await_earlier_work(coll, stream);
    if (status != FERRY_OK || !is_pageable)
        return status;
    pthread_mutex_lock(&lock);
    status = hold_pages(coll->gpu, pins, (uintptr_t)data / page * page,
                        ferry_round_up((uintptr_t)data + bytes, page));
    pthread_mutex_unlock(&lock);
    coll->caller_waits = pins->held != NULL;
    return status;
}

int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status)
{
    if (!pins->held)
        return status;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    coll->caller_waits = false;
    /* The kernel ends by itself at an abort, an exit or the deadline. */
    if (status == FERRY_OK || coll->has_launch_error)
        ferry_error_keep(
            &error, ferry_stream_wait_interruptibly(coll->gpu, (struct ferry_stream *)stream, FERRY_FOREVER));
    ferry_error_keep(&error, ferry_coll_status(coll));
    pthread_mutex_lock(&lock);
    while (pins->count > 0)
        drop_pin(pins->held[--pins->count]);
    pthread_mutex_unlock(&lock);
    free(pins->held);
    return ferry_error_raise(&error);
}
