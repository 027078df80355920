/* A failed coll: explaining its report, and setting the abort flags that its kernels cannot. */
#include <inttypes.h>

#include "collective/coll.h"
#include "device/gpu.h"

/*
 * An abort flag, or a channel's failure, can arrive this long before the control socket's notice of an exit.
 */
#define EXIT_NOTICE_NS (500 * FERRY_MS)

static int explain_sizes(const ferry_coll *coll, const struct ferry_coll_report *report)
{
    return ferry_fail(FERRY_ERR_MISMATCH, "rank %u sends %" PRIu64 " bytes, where rank %u receives %" PRIu64,
                      report->peer, report->theirs.count, coll->dev.rank, report->ours.count);
}

/* The rank that the report is about, or FERRY_NONE. */
static int peer_of(const ferry_coll *coll, const struct ferry_coll_report *report)
{
    if (report->cause == FERRY_CAUSE_MEMBER)
        return coll->island_ranks[report->peer];
    if (report->cause == FERRY_CAUSE_ISLAND)
        return ferry_island_rank(coll, report->peer, coll->dev.scratch.member);
    return report->cause == FERRY_CAUSE_P2P ? (int)report->peer : FERRY_NONE;
}

static int explain_abort_flag(int status, uint64_t abort_flag, int peer)
{
    ferry_set_error("a call failed on rank %d, with %s", FERRY_ABORT_RANK(abort_flag),
                    ferry_status_name(FERRY_ABORT_STATUS(abort_flag)));
    return peer == FERRY_NONE
               ? status
               : ferry_fail(status, "%s, while this rank waited for rank %d", ferry_last_error(), peer);
}

/* The kernels know only which rank they waited for. The scratch team learns which one exited first. */
static bool await_exit_notice(ferry_coll *coll)
{
    const bool has_waited = __atomic_load_n(&coll->has_awaited_exit, __ATOMIC_RELAXED);
    const uint64_t deadline = ferry_deadline(has_waited ? 0 : EXIT_NOTICE_NS);
    while (ferry_team_status(coll->scratch) == FERRY_OK && !ferry_expired(deadline))
        ferry_sleep(FERRY_MS);
    __atomic_store_n(&coll->has_awaited_exit, true, __ATOMIC_RELAXED);
    return ferry_team_status(coll->scratch) == FERRY_ERR_PEER_GONE;
}

/* One of those for sends to the peer, or NULL. */
static ferry_channel *fifo_channel(const ferry_coll *coll, int peer)
{
    ferry_channel *channel = NULL;
    for (enum ferry_purpose purpose = 0; purpose < FERRY_PURPOSES && coll->inter.fifos && !channel; purpose++)
        channel = coll->inter.fifos[2 * ferry_inter_fifo_index(coll, purpose, peer)];
    return channel;
}

static int explain_wait(const ferry_coll *coll, const struct ferry_coll_report *report, int status, int peer)
{
    const bool is_on_rail = report->cause == FERRY_CAUSE_ISLAND;
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status,
                          "rank %d%s did not do its part of a call before the deadline (FERRY_TIMEOUT_MS)",
                          peer, is_on_rail ? ", or a rank that it waits for," : "");
    if (ferry_team_status(coll->scratch) == status)
        return status;
    ferry_channel *channel = is_on_rail ? coll->inter.rails[report->peer] : fifo_channel(coll, peer);
    if (channel && ferry_channel_status(channel) == status)
        return ferry_fail(status, "a call lost rank %d: %s", peer, ferry_last_error());
    return ferry_fail(status, "a call lost rank %d (%s)", peer, ferry_status_name(status));
}

int ferry_coll_status(ferry_coll *coll)
{
    if (!coll)
        return ferry_fail_null("coll");
    const struct ferry_coll_report *report = coll->dev.report;
    /* [report] Pairs with the release in report_failure(). */
    const int status = (int)__atomic_load_n(&report->status, __ATOMIC_ACQUIRE);
    /* [launch-error] */
    if (__atomic_load_n(&coll->has_launch_error, __ATOMIC_ACQUIRE))
        return ferry_error_raise(&coll->launch_error);
    if (status == FERRY_OK)
        return FERRY_OK;
    if (report->cause == FERRY_CAUSE_LOST_PEER)
        return ferry_fail(status,
                          "a send, receive or signal needs rank %u, which has exited, aborted or left",
                          report->peer);
    const int peer = peer_of(coll, report);
    const int origin = report->abort_flag != 0 ? FERRY_ABORT_STATUS(report->abort_flag) : status;
    const bool is_loss =
        origin == FERRY_ERR_PEER_GONE || (origin == FERRY_ERR_ABORTED && report->abort_flag != 0);
    if (is_loss && await_exit_notice(coll))
        return FERRY_ERR_PEER_GONE;
    if (report->abort_flag != 0)
        return explain_abort_flag(is_loss ? FERRY_ERR_PEER_GONE : status, report->abort_flag, peer);
    if (report->cause == FERRY_CAUSE_OVERLAP)
        return ferry_fail(
            status, "two calls ran at once on one ferry_coll; put them on one stream, or make a second");
    if (report->cause == FERRY_CAUSE_SIZES)
        return explain_sizes(coll, report);
    return status == FERRY_ERR_MISMATCH
               ? ferry_calls_differ(peer, report->theirs, (int)coll->dev.rank, report->ours)
               : explain_wait(coll, report, status, peer);
}

int ferry_coll_check(ferry_coll *coll)
{
    int status = ferry_coll_status(coll);
    if (status == FERRY_OK)
        status = ferry_team_status(coll->scratch);
    return status == FERRY_OK ? ferry_comm_check_resumed(coll->comm) : status;
}

int ferry_coll_check_caller(const ferry_coll *coll)
{
    if (!coll)
        return ferry_fail_null("coll");
    if (ferry_comm_status(coll->comm) == FERRY_ERR_ARGUMENT)
        return FERRY_ERR_ARGUMENT;
    if (!ferry_coll_is_on_gpu(coll)) /* the caller itself will wait for the other ranks */
        ferry_back_off_allow_sleeps(coll->ranks_on_node);
    return ferry_thread_may_block();
}

int ferry_coll_check_calls(ferry_coll *coll)
{
    if (!coll->dev.survives_exits)
        return ferry_coll_check(coll);
    int status = ferry_comm_status(coll->comm);
    if (status == FERRY_OK)
        status = ferry_comm_check_resumed(coll->comm);
    return status == FERRY_OK ? ferry_coll_status(coll) : status;
}

int ferry_coll_check_p2p(ferry_coll *coll)
{
    const int status = ferry_coll_check_calls(coll);
    const bool goes_on = status == FERRY_ERR_PEER_GONE && coll->dev.survives_exits &&
                         __atomic_load_n(&coll->dev.report->has_held, __ATOMIC_RELAXED) == 0;
    return goes_on ? FERRY_OK : status;
}

int ferry_coll_launched(ferry_coll *coll, int status)
{
    if (status == FERRY_OK || coll->has_launch_error ||
        __atomic_load_n(&coll->dev.report->status, __ATOMIC_RELAXED) != 0)
        return status;
    ferry_error_keep(&coll->launch_error, status);
    __atomic_store_n(&coll->has_launch_error, true, __ATOMIC_RELEASE); /* [launch-error] */
    /* The other ranks notice an exit or a deadline themselves, but not this rank's lack of resources. */
    if (status == FERRY_ERR_MEMORY || status == FERRY_ERR_SYSTEM)
        ferry_coll_abort_all(coll);
    return ferry_error_raise(&coll->launch_error);
}

static void abort_island(const ferry_coll *coll, uint64_t abort_flag)
{
    struct ferry_stream *stream = NULL;
    if (ferry_coll_is_on_gpu(coll) && !coll->dev.is_on_host &&
        ferry_stream_create(coll->gpu, &stream) != FERRY_OK)
        return;
    for (int member = 0; member < (int)coll->dev.scratch.size; member++) {
        struct ferry_abort_words *theirs = ferry_team_address(coll->scratch, member);
        if (stream)
            ferry_stream_fill(coll->gpu, stream, &theirs->flag, &abort_flag, sizeof(abort_flag),
                              ferry_deadline(FERRY_AFTER_ABORT_NS));
        else
            __atomic_store_n(&theirs->flag, abort_flag, __ATOMIC_RELAXED);
    }
    if (stream)
        ferry_stream_destroy(coll->gpu, stream);
}

/* A failed collective sets all ranks' flags itself. A failed send or receive sets only the island's. */
void ferry_coll_abort_all(ferry_coll *coll)
{
    const struct ferry_coll_report *report = coll->dev.report;
    const int status = ferry_coll_status(coll);
    const bool is_known = report->abort_flag != 0 || report->cause == FERRY_CAUSE_MEMBER ||
                          report->cause == FERRY_CAUSE_ISLAND || report->cause == FERRY_CAUSE_LOST_PEER;
    if (status == FERRY_OK || coll->has_set_flags || (is_known && !coll->has_launch_error))
        return;
    const uint64_t abort_flag = FERRY_ABORT_FLAG(coll->dev.rank, status);
    /* The flags are not mapped, and no rank is in a call. */
    if (ferry_comm_check_resumed(coll->comm) != FERRY_OK)
        return;
    coll->has_set_flags = true;
    if (coll->has_launch_error)
        abort_island(coll, abort_flag);
    for (uint32_t rank = 0; rank < coll->dev.size; rank++)
        if (coll->coords[rank].island != coll->dev.island &&
            ferry_inter_abort(coll, (int)rank, abort_flag) == FERRY_ERR_TIMEOUT)
            return;
}
