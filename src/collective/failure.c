/* Putting a failed call into words, and comparing calls before they run. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "collective/coll.h"

static const char *kind_name(unsigned kind)
{
    static const char *const names[] = {"allreduce", "reduce",     "reduce-scatter", "broadcast",
                                        "allgather", "all-to-all", "barrier"};
    return kind <= FERRY_BARRIER ? names[kind] : NULL;
}

static int differ_in_name(const char *what, int peer, const char *theirs, int rank, const char *ours)
{
    return ferry_fail(FERRY_ERR_MISMATCH, "rank %d differs in the %s: it has %s, where rank %d has %s", peer,
                      what, theirs ? theirs : "another", rank, ours);
}

static int differ_in_number(const char *what, int peer, uint64_t theirs, int rank, uint64_t ours)
{
    return ferry_fail(FERRY_ERR_MISMATCH,
                      "rank %d differs in the %s: it has %" PRIu64 ", where rank %d has %" PRIu64, peer, what,
                      theirs, rank, ours);
}

static int differ(int peer, struct ferry_signature theirs, int rank, struct ferry_signature ours)
{
    struct ferry_call_form a, b;
    memcpy(&a, &theirs.form, sizeof(a));
    memcpy(&b, &ours.form, sizeof(b));
    if (a.kind != b.kind)
        return differ_in_name("collective", peer, kind_name(a.kind), rank, kind_name(b.kind));
    if (theirs.count != ours.count)
        return differ_in_number("count", peer, theirs.count, rank, ours.count);
    if (a.type != b.type)
        return differ_in_name("type", peer, ferry_datatype_name(a.type), rank, ferry_datatype_name(b.type));
    if (a.reduction != b.reduction)
        return differ_in_name("reduction", peer, ferry_reduction_name(a.reduction), rank,
                              ferry_reduction_name(b.reduction));
    if (a.root != b.root)
        return differ_in_number("root", peer, a.root, rank, b.root);
    if (a.algorithm != b.algorithm)
        return differ_in_name("algorithm", peer, ferry_algorithm_name(a.algorithm), rank,
                              ferry_algorithm_name(b.algorithm));
    if (a.reproducible != b.reproducible)
        return differ_in_number("reproducible mode", peer, a.reproducible, rank, b.reproducible);
    return differ_in_number("blocks", peer, a.blocks, rank, b.blocks);
}

static bool are_equal(struct ferry_signature one, struct ferry_signature other)
{
    return one.count == other.count && one.form == other.form;
}

/* A rank whose call more than half of them share, if there is one. */
static int find_usual(const struct ferry_signature *all, int size)
{
    int usual = 0;
    for (int rank = 0, lead = 0; rank < size; rank++) {
        usual = lead == 0 ? rank : usual;
        lead += are_equal(all[rank], all[usual]) ? 1 : -1;
    }
    return usual;
}

int ferry_coll_compare(ferry_coll *coll, int status, struct ferry_signature signature)
{
    const int size = (int)coll->ground.size;
    struct ferry_signature *all = calloc((size_t)size, sizeof(*all));
    status = ferry_coll_vote(coll->comm, all ? status : ferry_fail_memory("comparing a call"), &signature,
                             all, sizeof(signature));
    const int usual = all ? find_usual(all, size) : 0;
    for (int rank = 0; all && rank < size && status == FERRY_OK; rank++)
        if (!are_equal(all[rank], all[usual]))
            status = differ(rank, all[rank], usual, all[usual]);
    free(all);
    return status;
}

static int explain_sizes(const ferry_coll *coll, const struct ferry_coll_report *report)
{
    if (report->ours.form != report->theirs.form)
        return ferry_fail(FERRY_ERR_MISMATCH,
                          "rank %u and rank %u have a send or receive and a collective in different orders",
                          report->peer, coll->ground.rank);
    return ferry_fail(FERRY_ERR_MISMATCH, "rank %u sends %" PRIu64 " bytes, where rank %u receives %" PRIu64,
                      report->peer, report->theirs.count, coll->ground.rank, report->ours.count);
}

static int explain_wait(const ferry_coll *coll, int status, int peer)
{
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(
            status, "rank %d did not do its part of a collective call before the deadline (FERRY_TIMEOUT_MS)",
            peer);
    if (ferry_team_status(coll->scratch) == status)
        return status;
    const struct ferry_coll_home home = coll->homes[peer];
    const bool is_on_rail = coll->ground.rails && home.member == coll->ground.scratch.member;
    ferry_channel *channel = is_on_rail ? coll->links.rails[home.island] : NULL;
    channel = !channel && coll->links.pipes ? coll->links.pipes[2 * peer] : channel;
    if (channel && ferry_channel_status(channel) == status)
        return ferry_fail(status, "a collective call lost rank %d: %s", peer, ferry_last_error());
    return ferry_fail(status, "a collective call lost rank %d (%s)", peer, ferry_status_name(status));
}

int ferry_coll_status(ferry_coll *coll)
{
    if (!coll)
        return ferry_fail_null("coll");
    const struct ferry_coll_report *report = coll->ground.report;
    /* [report] Pairs with the release in report_failure(). */
    const int status = (int)__atomic_load_n(&report->status, __ATOMIC_ACQUIRE);
    if (status == FERRY_OK)
        return FERRY_OK;
    int peer = (int)report->peer;
    switch (report->cause) {
    case FERRY_CAUSE_OVERLAP:
        return ferry_fail(
            status, "two calls ran at once on one ferry_coll; put them on one stream, or make a second");
    case FERRY_CAUSE_HEARSAY:
        return ferry_fail(status, "a collective call failed on rank %d, with %s", peer,
                          ferry_status_name((int)report->theirs.count));
    case FERRY_CAUSE_SIZES:
        return explain_sizes(coll, report);
    case FERRY_CAUSE_MEMBER:
        peer = coll->island_ranks[peer];
        break;
    case FERRY_CAUSE_ISLAND:
        peer = ferry_island_rank(coll, report->peer, coll->ground.scratch.member);
        break;
    default:
        break;
    }
    return status == FERRY_ERR_MISMATCH ? differ(peer, report->theirs, (int)coll->ground.rank, report->ours)
                                        : explain_wait(coll, status, peer);
}

int ferry_coll_check(ferry_coll *coll)
{
    const int status = ferry_coll_status(coll);
    return status == FERRY_OK ? ferry_team_status(coll->scratch) : status;
}
