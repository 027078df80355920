/* Failing a call. The first thread to fail reports to the host, and sets its neighbours' abort flags. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ABORT_H
#define FERRY_COLLECTIVE_ALGORITHMS_ABORT_H

#include "platform.h"

/* A wait on a port checks the abort flags this often. */
#define ABORT_CHECK_NS 1000000U

/*
 * A rank may have finished a collective and left while the others are still at its last step, which takes
 * them far less than this. If a wait lasts longer after an exit, that rank had not finished.
 */
#define EXIT_GRACE_NS 1000000000U

BLOCK_FN struct ferry_abort_words *abort_words(const struct ferry_dev_comm *dev)
{
    return (struct ferry_abort_words *)dev->scratch.own;
}

/* Their `flag` may lack what other ranks have set. */
BLOCK_FN struct ferry_abort_words *local_words(const struct ferry_dev_comm *dev)
{
    return (struct ferry_abort_words *)dev->local;
}

/* Out of line, since it is long and calls within an island never come to it. */
RARE_FN int put_and_signal(const ferry_port *port, ferry_ref ref, uint64_t to, uint64_t from, uint64_t bytes)
{
    return ferry_post_to_proxy(port, ferry_post_of_copy(FERRY_OPCODE_PUT_SIGNAL, ref, to, ref, from, bytes));
}

BLOCK_FN void put_abort_flag(const struct ferry_dev_comm *dev, const ferry_port *port, uint64_t abort_flag)
{
    ferry_post_to_proxy(
        port, ferry_post_of_value(FERRY_OPCODE_INLINE, dev->inter_ref, 0, abort_flag, sizeof(abort_flag)));
}

RARE_FN int flush_port(const ferry_port *port)
{
    const struct ferry_post flush = ferry_post_of(FERRY_OPCODE_FLUSH);
    ferry_ticket ticket = {0};
    const int status = ferry_post_rest(port, &flush, FERRY_REST_ALL, &ticket);
    return status == FERRY_OK ? ferry_ticket_wait(port, ticket) : status;
}

/* [lost] Pairs with the release in mark_lost_member(). This rank is lost once it has aborted. */
BLOCK_FN bool is_lost(const struct ferry_dev_comm *dev, uint32_t member)
{
    return (ferry_acquire_sys(&dev->report->lost_members[member / 64]) >> member % 64 & 1) != 0;
}

/* Whether the status only says that a rank has left, which this call's other transfers survive. */
BLOCK_FN bool is_tolerated_exit(const struct ferry_dev_comm *dev, int status)
{
    return dev->needs_only_its_peers &&
           (status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_CLOSED || status == FERRY_ERR_ABORTED);
}

RARE_FN void report_failure(const struct ferry_dev_comm *dev, int status, uint64_t abort_flag,
                            enum ferry_coll_cause cause, uint32_t peer, struct ferry_signature ours,
                            struct ferry_signature theirs)
{
    if (ferry_cas_gpu(&local_words(dev)->reported, 0, 1) == 0) {
        struct ferry_coll_report *report = dev->report;
        report->abort_flag = abort_flag;
        report->cause = cause;
        report->peer = peer;
        report->ours = ours;
        report->theirs = theirs;
        store_release(&report->status, (uint64_t)status); /* [report] */
    }
    if (is_lost(dev, dev->scratch.member))
        ferry_store_sys(&local_words(dev)->is_stopped, 1);
    abort_flag = abort_flag != 0 ? abort_flag : FERRY_ABORT_FLAG(dev->rank, status);
    const bool is_tolerated = is_tolerated_exit(dev, status);
    const bool is_first =
        (is_tolerated || dev->is_on_host) && ferry_cas_gpu(&local_words(dev)->flag, 0, abort_flag) == 0;
    /* Only this rank's later collectives must fail, or they would pass on the undefined output. */
    if (is_tolerated) {
        /* PCIe has no atomics. */
        if (is_first && dev->is_on_host && ferry_load_sys(&abort_words(dev)->flag) == 0)
            ferry_store_sys(&abort_words(dev)->flag, abort_flag);
        return;
    }
    if (ferry_cas_gpu(&local_words(dev)->passed_on, 0, 1) != 0)
        return;
    for (uint32_t member = 0; member < dev->scratch.size; member++)
        ferry_store_sys((uint64_t *)dev->scratch.buffers.unicast[member], abort_flag);
    for (uint32_t island = 0; dev->rails && island < dev->islands; island++)
        if (island != dev->island)
            put_abort_flag(dev, &dev->rails[island], abort_flag);
}

/* Returns false, as does every function of the algorithms once the call has failed. */
BLOCK_FN bool fail_call(const struct ferry_dev_comm *dev, int status, enum ferry_coll_cause cause,
                        uint32_t peer)
{
    const struct ferry_signature none = {0, 0};
    report_failure(dev, status, 0, cause, peer, none, none);
    return false;
}

BLOCK_FN bool check_signature(const struct ferry_dev_comm *dev, enum ferry_coll_cause cause, uint32_t peer,
                              struct ferry_signature ours, struct ferry_signature theirs)
{
    const bool agrees = ours.count == theirs.count && ours.form == theirs.form;
    if (RARELY(!agrees))
        report_failure(dev, FERRY_ERR_MISMATCH, 0, cause, peer, ours, theirs);
    return agrees;
}

/* The abort flag in that word, or 0 if this call can ignore it. */
BLOCK_FN uint64_t load_abort_flag(const struct ferry_dev_comm *dev, const uint64_t *word)
{
    const uint64_t abort_flag = ferry_load_sys(word);
    return is_tolerated_exit(dev, FERRY_ABORT_STATUS(abort_flag)) ? 0 : abort_flag;
}

BLOCK_FN uint64_t any_abort_flag(const struct ferry_dev_comm *dev)
{
    const uint64_t abort_flag = load_abort_flag(dev, &abort_words(dev)->flag);
    return abort_flag != 0 || !dev->inter_buf ? abort_flag
                                              : load_abort_flag(dev, (const uint64_t *)dev->inter_buf);
}

BLOCK_FN int status_after_abort(uint64_t abort_flag)
{
    const int status = FERRY_ABORT_STATUS(abort_flag);
    return status == FERRY_ERR_MISMATCH || status == FERRY_ERR_TIMEOUT ? status : FERRY_ERR_REMOTE;
}

/* Fails the call unless the flag is 0. */
BLOCK_FN bool handle_abort(const struct ferry_dev_comm *dev, uint64_t abort_flag, enum ferry_coll_cause cause,
                           uint32_t peer)
{
    const struct ferry_signature none = {0, 0};
    if (RARELY(abort_flag != 0))
        report_failure(dev, status_after_abort(abort_flag), abort_flag, cause, peer, none, none);
    return abort_flag == 0;
}

BLOCK_FN bool check_abort(const struct ferry_dev_comm *dev, enum ferry_coll_cause cause, uint32_t peer)
{
    return handle_abort(dev, any_abort_flag(dev), cause, peer);
}

/* An exit's abort flag does not stop sends from starting, so they check whether this rank has stopped. */
BLOCK_FN bool may_start(const struct ferry_dev_comm *dev)
{
    const uint64_t is_stopped = ferry_load_sys(&local_words(dev)->is_stopped);
    return check_abort(dev, FERRY_CAUSE_NONE, 0) && is_stopped == 0;
}

/* A rank that fails sets the abort flags before it closes its channels, and the flags say more. */
BLOCK_FN bool fail_on_port(const struct ferry_dev_comm *dev, int status, enum ferry_coll_cause cause,
                           uint32_t peer)
{
    return check_abort(dev, cause, peer) && fail_call(dev, status, cause, peer);
}

/* A wait on a rail leaves its wait record with a channel, which knows the rank. */
BLOCK_FN struct ferry_timer timer_for(const struct ferry_dev_comm *dev, enum ferry_coll_cause cause,
                                      uint32_t peer)
{
    const ferry_team_port *team = &dev->scratch;
    const bool is_on_rail = cause == FERRY_CAUSE_ISLAND;
    struct ferry_timer timer = ferry_timer_of(
        team->timeout_ns, team->lookout, is_on_rail ? dev->rails[peer].arrived.failure : team->failure,
        cause == FERRY_CAUSE_P2P ? FERRY_AWAITS_TRANSFER : FERRY_AWAITS_COLLECTIVE);
    timer.record.subject = is_on_rail ? 0 : peer;
    return timer;
}

/* A wait keeps these in the low bits of the time at which it began, to spare the kernels a register. */
enum { HAS_SEEN_EXIT = 1, IS_LAST_POLL = 2, WAIT_FLAGS = HAS_SEEN_EXIT | IS_LAST_POLL };

/* A collective's wait after an exit. It polls once more before it fails, for data that came just before. */
BLOCK_FN int wait_after_exit(const struct ferry_dev_comm *dev, uint64_t *started_ns,
                             enum ferry_coll_cause cause, uint32_t peer)
{
    const uint64_t now = ferry_now_ns() | WAIT_FLAGS;
    if (*started_ns & IS_LAST_POLL)
        return FERRY_ERR_PEER_GONE;
    if (!(*started_ns & HAS_SEEN_EXIT) || now < *started_ns)
        *started_ns = now - IS_LAST_POLL;
    if (now - *started_ns >= EXIT_GRACE_NS || (cause == FERRY_CAUSE_MEMBER && is_lost(dev, peer)))
        *started_ns |= IS_LAST_POLL;
    return FERRY_OK;
}

BLOCK_FN int check_deadline(const struct ferry_dev_comm *dev, bool has_turn, uint64_t *started_ns,
                            enum ferry_coll_cause cause, uint32_t peer)
{
    struct ferry_timer timer = timer_for(dev, cause, peer);
    timer.started_ns = *started_ns;
    const bool has_expired = ferry_timer_expired(&timer, has_turn, 0);
    *started_ns = timer.started_ns & ~(uint64_t)WAIT_FLAGS;
    ferry_assist(has_turn ? ferry_overdue_queue(dev->scratch.lookout) : 0);
    return has_expired ? FERRY_ERR_TIMEOUT : FERRY_OK;
}

/*
 * Checks a long wait for an abort, an exit and the deadline. Returns when it began (now, if `started_ns` is
 * 0), or 0 after a failure. It reports outside all branches, since a call in nested ones makes the kernels
 * spill their convergence barriers.
 */
RARE_FN uint64_t review_wait(const struct ferry_dev_comm *dev, uint64_t started_ns,
                             enum ferry_coll_cause cause, uint32_t peer)
{
    const struct ferry_signature none = {0, 0};
    /* A wait on a rail comes here too seldom to win a turn, and has a wait record of its own to write. */
    const bool has_turn = cause == FERRY_CAUSE_ISLAND || ferry_check_take(&local_words(dev)->check);
    const int failure = has_turn ? (int)ferry_acquire_sys(dev->scratch.failure) : FERRY_OK; /* [failure] */
    if (failure != FERRY_OK)
        ferry_check_fail(&local_words(dev)->check);
    int status = failure;
    if (failure != FERRY_OK && dev->survives_exits)
        status = is_lost(dev, dev->scratch.member) ? FERRY_ERR_ABORTED : FERRY_OK;
    const uint64_t abort_flag = status == FERRY_OK ? any_abort_flag(dev) : 0;
    if (abort_flag != 0)
        status = status_after_abort(abort_flag);
    /* A p2p wait may rightly be long, and it notices the exit of its own peer. */
    if (status == FERRY_OK)
        status = failure != FERRY_OK && cause != FERRY_CAUSE_P2P
                     ? wait_after_exit(dev, &started_ns, cause, peer)
                     : check_deadline(dev, has_turn, &started_ns, cause, peer);
    if (status == FERRY_OK)
        return started_ns;
    report_failure(dev, status, abort_flag, cause, peer, none, none);
    return 0;
}

/* Whether a wait for `peer` should go on. `started_ns` is 0 at first. */
BLOCK_FN bool may_wait_on(const struct ferry_dev_comm *dev, uint64_t *started_ns, enum ferry_coll_cause cause,
                          uint32_t peer)
{
    *started_ns = review_wait(dev, *started_ns, cause, peer);
    return *started_ns != 0;
}

/* Pauses between two polls of a member's word. Returns whether the wait should go on. */
BLOCK_FN bool poll_again(const struct ferry_dev_comm *dev, uint32_t polls, uint64_t *started_ns,
                         uint32_t member)
{
    ferry_relax(polls);
    return !RARELY(ferry_check_is_due(polls, FERRY_WORD_POLLS_PER_CHECK)) ||
           may_wait_on(dev, started_ns, FERRY_CAUSE_MEMBER, member);
}

#endif
