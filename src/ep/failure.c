/* A failed ep: putting its kernels' report into words. */
#include <inttypes.h>

#include "ep/ep.h"

static int explain_terms(const struct ferry_ep_failure *failure, int status)
{
    static const char *const terms[] = {"", "format", "max_tokens", "hidden", "experts", "top_k"};
    static const char *const kinds[] = {"dispatch", "combine", "barrier"};
    const uint32_t term = (failure->cause - FERRY_EP_TERM_DIFFERS) % FERRY_COUNT(terms);
    if (term == 0)
        return ferry_fail(status, "rank %u makes a %s, where rank %u makes a %s", failure->at,
                          kinds[(uint64_t)failure->value % FERRY_COUNT(kinds)], failure->rank,
                          kinds[(uint64_t)failure->limit % FERRY_COUNT(kinds)]);
    return ferry_fail(status, "%s is %" PRId64 " on rank %u, and %" PRId64 " on rank %u", terms[term],
                      failure->value, failure->at, failure->limit, failure->rank);
}

static int explain_loss(const ferry_ep *ep, const struct ferry_ep_failure *failure, int status)
{
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail_aborted();
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status, "rank %u did not do its part of a call before the deadline of rank %u",
                          failure->at, failure->rank);
    ferry_channel *channel = failure->at < ep->base.ranks ? ep->links[failure->at].channel : NULL;
    if (channel && ferry_channel_status(channel) == status)
        return ferry_fail(status, "a call lost rank %u: %s", failure->at, ferry_last_error());
    return ferry_fail(status, "a call on rank %u lost rank %u (%s)", failure->rank, failure->at,
                      ferry_status_name(status));
}

int ferry_ep_status(ferry_ep *ep)
{
    if (!ep)
        return ferry_fail_null("ep");
    if (ep->has_error) /* [ep-error] */
        return ferry_error_raise(&ep->error);
    const struct ferry_ep_failure *failure = ep->base.report;
    /* [ep-report] Pairs with the release in keep_failure(). */
    const int status = (int)ferry_acquire_sys(&failure->status);
    if (status == FERRY_OK)
        return FERRY_OK;
    const uint32_t rank = failure->rank, at = failure->at;
    const int64_t value = failure->value, limit = failure->limit;
    switch (failure->cause) {
    case FERRY_EP_BAD_INDEX:
        return ferry_fail(status,
                          "token %u of rank %u has the expert index %" PRId64 "; allowed: -1 to %" PRId64, at,
                          rank, value, limit - 1);
    case FERRY_EP_NO_ROW:
        return ferry_fail(status,
                          "token %u of rank %u has the expert index %" PRId64
                          " in a combine, but was not dispatched to that expert",
                          at, rank, value);
    case FERRY_EP_BAD_RANGE:
        return ferry_fail(status,
                          "rank %u combines %u rows from row %u on for rank %u, which no dispatch gives",
                          rank, (uint32_t)value, (uint32_t)((uint64_t)value >> 32), at);
    case FERRY_EP_MANY_ROWS:
        return ferry_fail(status, "rank %u combines %" PRId64 " rows for rank %u; allowed: at most %" PRId64,
                          rank, value, at, limit);
    case FERRY_EP_BAD_TOKEN:
        return ferry_fail(
            status, "rank %u combines a row for source token %" PRId64 " of rank %u; allowed: 0 to %" PRId64,
            rank, value, at, limit - 1);
    case FERRY_EP_BAD_ORDER:
        return ferry_fail(status, "rank %u ran a receive without its send, or a third send before a receive",
                          rank);
    case FERRY_EP_BAD_MESSAGE:
        return ferry_fail(status, "rank %u has sent a malformed message to rank %u", at, rank);
    case FERRY_EP_LOST_PEER:
        return explain_loss(ep, failure, status);
    case FERRY_EP_OUT_OF_STEP:
        return ferry_fail(
            status, "ranks %u and %u have not made the same calls, or not masked each other alike", rank, at);
    default:
        return explain_terms(failure, status);
    }
}

int ferry_ep_keep_error(ferry_ep *ep, int status)
{
    if (status != FERRY_OK && !ep->has_error) {
        ep->error.status = FERRY_OK;
        ferry_error_keep(&ep->error, status);
        ep->has_error = true; /* [ep-error] */
    }
    return status;
}
