/*
 * Ordering calls that come on different streams. An event after each call would cost microseconds, and the
 * last stream may be gone by the time that there is another. So blocks count themselves out, and a new stream
 * waits for that count.
 */
#include "base/clock.h"
#include "collective/coll.h"
#include "device/gpu.h"
#include "device/user_stream.h"

/* [turn] Pairs with the release in finish(). */
static int await_launched(const ferry_coll *coll, ferry_cuda_stream stream)
{
    const struct ferry_alarm *words = (const struct ferry_alarm *)coll->ground.scratch.own;
    return ferry_stream_await_count(coll->gpu, stream, &words->finished,
                                    __atomic_load_n(&coll->turns.blocks, __ATOMIC_RELAXED));
}

/* A graph's kernels are not counted, since nobody knows how often they run. Its edges order them. */
static int take_turn(ferry_coll *coll, ferry_cuda_stream stream, struct ferry_stream_identity *identity)
{
    struct ferry_coll_turns *turns = &coll->turns;
    int status = ferry_stream_identify(coll->gpu, stream, identity);
    if (status != FERRY_OK)
        return status;
    if (identity->capture != 0)
        return identity->capture == turns->capture
                   ? ferry_stream_await_mark(coll->gpu, stream, turns->captured)
                   : FERRY_OK;
    if (turns->blocks > 0 && identity->stream != turns->stream)
        status = await_launched(coll, stream);
    turns->stream = identity->stream;
    return status;
}

/* In a capture an event adds nothing to the graph. */
static int end_captured_turn(ferry_coll *coll, ferry_cuda_stream stream, uint64_t capture)
{
    __atomic_store_n(&coll->turns.capture, capture, __ATOMIC_RELAXED);
    return ferry_stream_mark(coll->gpu, stream, &coll->turns.captured);
}

int ferry_turns_launch(ferry_coll *coll, const struct ferry_kernel *kernel, uint32_t blocks, uint32_t threads,
                       ferry_cuda_stream stream, struct ferry_coll_ground *job)
{
    struct ferry_stream_identity identity = {0, 0};
    int status = coll->turns.are_taken ? take_turn(coll, stream, &identity) : FERRY_OK;
    job->counts_finished = coll->turns.are_taken && identity.capture == 0;
    if (status == FERRY_OK)
        status = ferry_kernel_launch(kernel, blocks, threads, stream, job);
    if (status == FERRY_OK && job->counts_finished)
        __atomic_store_n(&coll->turns.blocks, coll->turns.blocks + blocks, __ATOMIC_RELAXED);
    if (status == FERRY_OK && identity.capture != 0)
        status = end_captured_turn(coll, stream, identity.capture);
    return status;
}

static int check_takes_turns(const ferry_coll *coll)
{
    if (!coll)
        return ferry_fail_null("coll");
    return coll->turns.are_taken ? FERRY_OK
                                 : ferry_fail(FERRY_ERR_ARGUMENT, "the coll was made without orders_streams");
}

int ferry_coll_wait(ferry_coll *coll)
{
    struct ferry_stream *stream = NULL;
    int status = check_takes_turns(coll);
    if (status != FERRY_OK || !ferry_coll_is_on_gpu(coll))
        return status;
    status = ferry_stream_create(coll->gpu, &stream);
    if (status != FERRY_OK)
        return status;
    status = await_launched(coll, (ferry_cuda_stream)stream);
    if (status == FERRY_OK)
        status = ferry_stream_wait(coll->gpu, stream, FERRY_FOREVER);
    ferry_stream_destroy(coll->gpu, stream);
    return status;
}

/* Nothing tells on which streams a graph was launched. */
int ferry_coll_wait_replays(ferry_coll *coll)
{
    const int status = check_takes_turns(coll);
    if (status != FERRY_OK || __atomic_load_n(&coll->turns.capture, __ATOMIC_RELAXED) == 0)
        return status;
    return ferry_gpu_wait(coll->gpu);
}
