/* A failed coll: putting its report into words, and spreading what the kernels cannot. */
#include <inttypes.h>

#include "base/clock.h"
#include "collective/coll.h"
#include "device/gpu.h"

/* A kernel's alarm, or a link's failure, can outrun the control sockets by this much. */
#define NEWS_NS (500 * FERRY_MS)

static int explain_sizes(const ferry_coll *coll, const struct ferry_coll_report *report)
{
    if (report->ours.form != report->theirs.form)
        return ferry_fail(FERRY_ERR_MISMATCH,
                          "rank %u and rank %u have a send or receive and a collective in different orders",
                          report->peer, coll->ground.rank);
    return ferry_fail(FERRY_ERR_MISMATCH, "rank %u sends %" PRIu64 " bytes, where rank %u receives %" PRIu64,
                      report->peer, report->theirs.count, coll->ground.rank, report->ours.count);
}

/* The rank that the report is about, or FERRY_NONE. */
static int peer_of(const ferry_coll *coll, const struct ferry_coll_report *report)
{
    if (report->cause == FERRY_CAUSE_MEMBER)
        return coll->island_ranks[report->peer];
    if (report->cause == FERRY_CAUSE_ISLAND)
        return ferry_island_rank(coll, report->peer, coll->ground.scratch.member);
    return report->cause == FERRY_CAUSE_PIPE ? (int)report->peer : FERRY_NONE;
}

static int explain_hearsay(int status, uint64_t alarm, int peer)
{
    ferry_set_error("a call failed on rank %d, with %s", FERRY_ALARM_RANK(alarm),
                    ferry_status_name(FERRY_ALARM_STATUS(alarm)));
    return peer == FERRY_NONE
               ? status
               : ferry_fail(status, "%s, while this rank waited for rank %d", ferry_last_error(), peer);
}

/* The kernels know only whom they waited for. The scratch team learns which rank it began with. */
static bool learns_of_loss(ferry_coll *coll)
{
    const bool has_waited = __atomic_load_n(&coll->has_awaited_news, __ATOMIC_RELAXED);
    const uint64_t deadline = ferry_deadline(has_waited ? 0 : NEWS_NS);
    while (ferry_team_status(coll->scratch) == FERRY_OK && !ferry_expired(deadline))
        ferry_sleep(FERRY_MS);
    __atomic_store_n(&coll->has_awaited_news, true, __ATOMIC_RELAXED);
    return ferry_team_status(coll->scratch) == FERRY_ERR_PEER_GONE;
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
    ferry_channel *channel = is_on_rail          ? coll->links.rails[report->peer]
                             : coll->links.pipes ? coll->links.pipes[2 * peer]
                                                 : NULL;
    if (channel && ferry_channel_status(channel) == status)
        return ferry_fail(status, "a call lost rank %d: %s", peer, ferry_last_error());
    return ferry_fail(status, "a call lost rank %d (%s)", peer, ferry_status_name(status));
}

int ferry_coll_status(ferry_coll *coll)
{
    if (!coll)
        return ferry_fail_null("coll");
    const struct ferry_coll_report *report = coll->ground.report;
    /* [report] Pairs with the release in report_failure(). */
    const int status = (int)__atomic_load_n(&report->status, __ATOMIC_ACQUIRE);
    /* [unqueued] */
    if (__atomic_load_n(&coll->has_unqueued, __ATOMIC_ACQUIRE))
        return ferry_error_raise(&coll->unqueued);
    if (status == FERRY_OK)
        return FERRY_OK;
    if (report->cause == FERRY_CAUSE_LOST_PEER)
        return ferry_fail(status, "a send or receive needs rank %u, which has exited, aborted or left",
                          report->peer);
    const int peer = peer_of(coll, report);
    const int origin = report->alarm != 0 ? FERRY_ALARM_STATUS(report->alarm) : status;
    const bool is_loss = origin == FERRY_ERR_PEER_GONE || (origin == FERRY_ERR_ABORTED && report->alarm != 0);
    if (is_loss && learns_of_loss(coll))
        return FERRY_ERR_PEER_GONE;
    if (report->alarm != 0)
        return explain_hearsay(is_loss ? FERRY_ERR_PEER_GONE : status, report->alarm, peer);
    if (report->cause == FERRY_CAUSE_OVERLAP)
        return ferry_fail(
            status, "two calls ran at once on one ferry_coll; put them on one stream, or make a second");
    if (report->cause == FERRY_CAUSE_SIZES)
        return explain_sizes(coll, report);
    return status == FERRY_ERR_MISMATCH
               ? ferry_calls_differ(peer, report->theirs, (int)coll->ground.rank, report->ours)
               : explain_wait(coll, report, status, peer);
}

int ferry_coll_check(ferry_coll *coll)
{
    const int status = ferry_coll_status(coll);
    return status == FERRY_OK ? ferry_team_status(coll->scratch) : status;
}

int ferry_coll_check_calls(ferry_coll *coll)
{
    if (!coll || !coll->ground.survives_exits)
        return ferry_coll_check(coll);
    const int status = ferry_comm_status(coll->comm);
    return status == FERRY_OK ? ferry_coll_status(coll) : status;
}

int ferry_coll_note_launch(ferry_coll *coll, int status)
{
    if (status == FERRY_OK || coll->has_unqueued ||
        __atomic_load_n(&coll->ground.report->status, __ATOMIC_RELAXED) != 0)
        return status;
    ferry_error_keep(&coll->unqueued, status);
    __atomic_store_n(&coll->has_unqueued, true, __ATOMIC_RELEASE); /* [unqueued] */
    /* The others see an exit or a deadline for themselves, but not this rank's shortage. */
    if (status == FERRY_ERR_MEMORY || status == FERRY_ERR_SYSTEM)
        ferry_coll_warn_all(coll);
    return ferry_error_raise(&coll->unqueued);
}

static void warn_island(const ferry_coll *coll, uint64_t alarm)
{
    struct ferry_stream *stream = NULL;
    if (ferry_coll_is_on_gpu(coll) && ferry_stream_create(coll->gpu, &stream) != FERRY_OK)
        return;
    for (int member = 0; member < (int)coll->ground.scratch.size; member++) {
        struct ferry_alarm *theirs = ferry_team_address(coll->scratch, member);
        if (stream)
            ferry_stream_fill(coll->gpu, stream, &theirs->raised, &alarm, sizeof(alarm),
                              ferry_deadline(FERRY_AFTER_ABORT_NS));
        else
            __atomic_store_n(&theirs->raised, alarm, __ATOMIC_RELAXED);
    }
    if (stream)
        ferry_stream_destroy(coll->gpu, stream);
}

/* All ranks meet the failure of a collective. Only the island hears of another by itself. */
void ferry_coll_warn_all(ferry_coll *coll)
{
    const struct ferry_coll_report *report = coll->ground.report;
    const int status = ferry_coll_status(coll);
    const bool is_known = report->alarm != 0 || report->cause == FERRY_CAUSE_MEMBER ||
                          report->cause == FERRY_CAUSE_ISLAND || report->cause == FERRY_CAUSE_LOST_PEER;
    if (status == FERRY_OK || coll->has_warned || (is_known && !coll->has_unqueued))
        return;
    const uint64_t alarm = FERRY_ALARM(coll->ground.rank, status);
    coll->has_warned = true;
    if (coll->has_unqueued)
        warn_island(coll, alarm);
    for (uint32_t rank = 0; rank < coll->ground.size; rank++)
        if (coll->homes[rank].island != coll->ground.island &&
            ferry_links_warn(coll, (int)rank, alarm) == FERRY_ERR_TIMEOUT)
            return;
}
