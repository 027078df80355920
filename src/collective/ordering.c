/*
 * Ordering calls that come on different streams. An event after each call would cost microseconds, and the
 * last stream may be destroyed before the next call. So finished blocks raise a counter, which a new stream
 * waits for. Replays do use an event, since only the driver knows when a graph is launched.
 */
#include "collective/coll.h"
#include "device/gpu.h"

/* [call-done] Pairs with the release in finish(). */
static int await_launched(const ferry_coll *coll, ferry_cuda_stream stream)
{
    const struct ferry_abort_words *words = (const struct ferry_abort_words *)coll->dev.local;
    return ferry_stream_await_count(coll->gpu, stream, &words->finished,
                                    __atomic_load_n(&coll->order.blocks, __ATOMIC_RELAXED));
}

/* ---- Direct calls ---- */

static int before_direct_call(ferry_coll *coll, ferry_cuda_stream stream, uint64_t number)
{
    struct ferry_coll_order *order = &coll->order;
    const bool has_changed = order->blocks > 0 && number != order->stream;
    order->stream = number;
    if (order->latest)
        return ferry_stream_await_event(coll->gpu, stream, order->latest);
    return has_changed ? await_launched(coll, stream) : FERRY_OK;
}

static int after_direct_call(ferry_coll *coll, ferry_cuda_stream stream, uint32_t blocks)
{
    struct ferry_coll_order *order = &coll->order;
    __atomic_store_n(&order->blocks, order->blocks + blocks, __ATOMIC_RELAXED);
    return order->latest ? ferry_stream_record(coll->gpu, stream, &order->latest) : FERRY_OK;
}

/* ---- Captured calls. They are not counted, since nobody knows how often they run. ---- */

/* Records `latest` behind the direct calls so far, which recorded no event. */
static int record_launched(ferry_coll *coll)
{
    struct ferry_stream *stream = NULL;
    struct CUevent_st *event = NULL;
    int status = ferry_stream_create(coll->gpu, &stream);
    if (status != FERRY_OK)
        return status;
    status = await_launched(coll, (ferry_cuda_stream)stream);
    if (status == FERRY_OK)
        status = ferry_stream_record(coll->gpu, (ferry_cuda_stream)stream, &event);
    ferry_stream_destroy(coll->gpu, stream);
    __atomic_store_n(&coll->order.latest, event, __ATOMIC_RELEASE); /* [latest] */
    return status;
}

static int before_captured_call(ferry_coll *coll, ferry_cuda_stream stream, uint64_t capture)
{
    struct ferry_coll_order *order = &coll->order;
    if (capture == order->capture)
        return ferry_stream_await_event(coll->gpu, stream, order->captured);
    if (!order->include_replays)
        return FERRY_OK;
    order->latest_in_capture = (struct ferry_record_node){NULL, NULL};
    const int status = order->latest ? FERRY_OK : record_launched(coll);
    return status == FERRY_OK ? ferry_capture_await_event(coll->gpu, stream, order->latest) : status;
}

/* The event `captured` becomes an edge of the graph, and adds no node to it. */
static int after_captured_call(ferry_coll *coll, ferry_cuda_stream stream, uint64_t capture)
{
    struct ferry_coll_order *order = &coll->order;
    __atomic_store_n(&order->capture, capture, __ATOMIC_RELAXED);
    const int status = ferry_stream_record(coll->gpu, stream, &order->captured);
    if (status != FERRY_OK || !order->include_replays)
        return status;
    return ferry_capture_record(coll->gpu, stream, order->latest, &order->latest_in_capture);
}

int ferry_ordered_launch(ferry_coll *coll, const struct ferry_kernel *kernel, uint32_t blocks,
                         uint32_t threads, ferry_cuda_stream stream, struct ferry_dev_comm *args)
{
    args->holds_stream = coll->holds_streams && !coll->caller_waits;
    if (!coll->order.is_enabled)
        return ferry_kernel_launch(kernel, blocks, threads, stream, args);
    struct ferry_stream_identity identity = {0, 0};
    int status = ferry_stream_identify(coll->gpu, stream, &identity);
    const bool is_direct = identity.capture == 0;
    args->counts_finished = is_direct;
    if (status == FERRY_OK)
        status = is_direct ? before_direct_call(coll, stream, identity.stream)
                           : before_captured_call(coll, stream, identity.capture);
    if (status == FERRY_OK)
        status = ferry_kernel_launch(kernel, blocks, threads, stream, args);
    if (status != FERRY_OK)
        return status;
    return is_direct ? after_direct_call(coll, stream, blocks)
                     : after_captured_call(coll, stream, identity.capture);
}

/* ---- Waiting on the host ---- */

static int check_is_ordered(const ferry_coll *coll)
{
    const int status = ferry_coll_check_caller(coll);
    return status != FERRY_OK || coll->order.is_enabled
               ? status
               : ferry_fail(FERRY_ERR_ARGUMENT, "the coll was made without orders_streams");
}

/* Waits for the event, or with NULL for the direct calls. */
static int wait_on_host(const ferry_coll *coll, struct CUevent_st *event)
{
    struct ferry_stream *stream = NULL;
    /* A suspend has waited for all calls, and has unmapped their count. */
    if (ferry_comm_check_resumed(coll->comm) != FERRY_OK)
        return FERRY_OK;
    int status = ferry_stream_create(coll->gpu, &stream);
    if (status != FERRY_OK)
        return status;
    status = event ? ferry_stream_await_event(coll->gpu, (ferry_cuda_stream)stream, event)
                   : await_launched(coll, (ferry_cuda_stream)stream);
    if (status == FERRY_OK)
        status = ferry_stream_wait(coll->gpu, stream, FERRY_FOREVER);
    ferry_stream_destroy(coll->gpu, stream);
    return status;
}

int ferry_coll_wait(ferry_coll *coll)
{
    const int status = check_is_ordered(coll);
    return status == FERRY_OK && ferry_coll_is_on_gpu(coll) ? wait_on_host(coll, NULL) : status;
}

int ferry_coll_wait_replays(ferry_coll *coll)
{
    const int status = check_is_ordered(coll);
    if (status != FERRY_OK || __atomic_load_n(&coll->order.capture, __ATOMIC_RELAXED) == 0)
        return status;
    /* [latest] Pairs with the release in record_launched(). Without the event, wait for the whole GPU. */
    struct CUevent_st *latest = __atomic_load_n(&coll->order.latest, __ATOMIC_ACQUIRE);
    return latest ? wait_on_host(coll, latest) : ferry_gpu_wait(coll->gpu);
}
