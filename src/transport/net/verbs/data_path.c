/* The data path: when chains are posted, and how they complete. */
#include "transport/net/verbs/link.h"

#include <errno.h>

enum {
    /* Beyond these, ops are better off with the proxy, which can join them, take turns, and drop them. */
    MAX_WAITING = 512,
    MAX_BYTES = 16 << 20,
    /* With this many chains to keep the NIC busy, the next one waits until it is worth a doorbell. */
    ENOUGH_CHAINS = 4,
    MIN_CHAIN_REQUESTS = 32,
    POLLED_AT_ONCE = 16,
    ENDS_CHAIN = 1, /* the id of a chain's last request; after an error, the others complete too */
};

/* A halted queue pair gives its requests back at once. One that does not must not hang the ops. */
#define DRAIN_NS (200 * FERRY_MS)

int ferry_verbs_submit(struct ferry_link *link, struct ferry_op *op)
{
    struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    if (verbs->waiting_count >= MAX_WAITING || verbs->bytes_taken - verbs->bytes_done >= MAX_BYTES)
        return FERRY_AGAIN;
    op->mark = verbs->bytes_taken += op->bytes;
    verbs->waiting_count += (uint32_t)ferry_op_pieces(op);
    ferry_op_queue_push(&verbs->waiting, op);
    return FERRY_IN_FLIGHT;
}

/* ---- Failing ---- */

int ferry_verbs_fail_request(const struct ferry_verbs_link *verbs, const struct ibv_wc *completion)
{
    const bool is_unanswered = completion->status == IBV_WC_RETRY_EXC_ERR;
    if (is_unanswered && ferry_verbs_check_port(verbs->nic->context, &verbs->nic->port) != FERRY_OK)
        return ferry_fail(FERRY_ERR_SYSTEM, "a request %s ended with \"%s\"; %s", verbs->path,
                          ferry_ibv.wc_status_str(completion->status), ferry_last_error());
    return ferry_fail(
        FERRY_ERR_SYSTEM, "a request %s ended with \"%s\" (status %d, vendor %#x)%s", verbs->path,
        ferry_ibv.wc_status_str(completion->status), (int)completion->status, completion->vendor_err,
        is_unanswered ? "; if that rank lives, check the network, FERRY_NIC, FERRY_IB_GID_INDEX "
                        "and FERRY_IB_TIMEOUT"
                      : "");
}

static void halt(struct ferry_verbs_link *verbs, int status)
{
    if (verbs->link.failure.status != FERRY_OK)
        return;
    ferry_error_keep(&verbs->link.failure, status);
    verbs->drain_deadline = ferry_deadline(DRAIN_NS);
    ferry_verbs_halt_qp(verbs->qp);
}

void ferry_verbs_abort_link(struct ferry_link *link)
{
    struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    halt(verbs, ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has gone", verbs->peer));
}

static void fail_ops(const struct ferry_verbs_link *verbs, struct ferry_op_queue *ops,
                     struct ferry_op_queue *completed)
{
    for (struct ferry_op *op; (op = ferry_op_queue_pop(ops));) {
        op->status = verbs->link.failure.status;
        ferry_op_queue_push(completed, op);
    }
}

static void fail_all(struct ferry_verbs_link *verbs, struct ferry_op_queue *completed)
{
    while (verbs->chains_done != verbs->chains_made)
        fail_ops(verbs, &verbs->chains[verbs->chains_done++ % FERRY_MAX_CHAINS].ops, completed);
    fail_ops(verbs, &verbs->waiting, completed);
    verbs->waiting_count = 0;
    verbs->bytes_done = verbs->bytes_taken;
}

/* ---- Posting ---- */

static struct ferry_verbs_request *last_request(struct ferry_verbs_link *verbs)
{
    return &verbs->requests[verbs->chains[(verbs->chains_made - 1) % FERRY_MAX_CHAINS].requests - 1];
}

static bool start_chain(struct ferry_verbs_link *verbs)
{
    const uint64_t in_flight = verbs->chains_made - verbs->chains_done;
    const uint32_t room = MIN(verbs->credits, FERRY_CHAIN_REQUESTS);
    if (verbs->waiting_count == 0 || room <= verbs->reserve || in_flight == FERRY_MAX_CHAINS ||
        (in_flight >= ENOUGH_CHAINS &&
         (room < MIN_CHAIN_REQUESTS || verbs->waiting_count < MIN_CHAIN_REQUESTS)))
        return false;
    struct ferry_verbs_chain *chain = &verbs->chains[verbs->chains_made % FERRY_MAX_CHAINS];
    ferry_verbs_make_chain(verbs, room, chain);
    if (chain->requests == 0)
        return false;
    verbs->chains_made++;
    verbs->credits -= chain->requests;
    verbs->unposted = &verbs->requests[0].work;
    last_request(verbs)->work.send_flags |= IBV_SEND_SIGNALED;
    return true;
}

/* Returns whether the NIC took it all. It may refuse even though the credits say that it has room. */
static bool post_chain(struct ferry_verbs_link *verbs)
{
    struct ferry_verbs_request *last = last_request(verbs);
    struct ibv_send_wr *refused = verbs->unposted;
    last->work.next = NULL;
    last->work.wr_id = ENDS_CHAIN;
    const int error = ibv_post_send(verbs->qp, verbs->unposted, &refused);
    last->work.next = &last[1].work;
    last->work.wr_id = 0;
    verbs->unposted = error == 0 ? NULL : refused;
    if (error != 0 && error != ENOMEM && error != -ENOMEM)
        halt(verbs, ferry_fail(FERRY_ERR_SYSTEM, "a request %s was refused (error %d)", verbs->path, error));
    return error == 0;
}

/* ---- Completing ---- */

static void end_chain(struct ferry_verbs_link *verbs, struct ferry_op_queue *completed)
{
    const struct ferry_verbs_chain *chain = &verbs->chains[verbs->chains_done++ % FERRY_MAX_CHAINS];
    verbs->credits += chain->requests;
    if (!chain->ops.first)
        return;
    *(completed->first ? &completed->last->next : &completed->first) = chain->ops.first;
    completed->last = chain->ops.last;
    verbs->bytes_done = chain->ops.last->mark;
}

/* Returns whether there were completions. */
static bool collect(struct ferry_verbs_link *verbs, struct ferry_op_queue *completed)
{
    struct ibv_wc completions[POLLED_AT_ONCE];
    if (verbs->chains_done == verbs->chains_made)
        return false;
    const int count = ibv_poll_cq(verbs->cq, POLLED_AT_ONCE, completions);
    if (count < 0)
        halt(verbs,
             ferry_fail(FERRY_ERR_SYSTEM, "the completion queue for requests %s is broken", verbs->path));
    for (const struct ibv_wc *next = completions; next < completions + count; next++) {
        if (next->status == IBV_WC_SUCCESS) {
            end_chain(verbs, completed);
            continue;
        }
        if (verbs->link.failure.status == FERRY_OK)
            halt(verbs, ferry_verbs_fail_request(verbs, next));
        if (next->wr_id == ENDS_CHAIN)
            fail_ops(verbs, &verbs->chains[verbs->chains_done++ % FERRY_MAX_CHAINS].ops, completed);
    }
    return count > 0;
}

bool ferry_verbs_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    bool moved = false;
    while (link->failure.status == FERRY_OK && (verbs->unposted || start_chain(verbs)) && post_chain(verbs))
        moved = true;
    const bool has_collected = collect(verbs, completed);
    /* Only its completion proves that the NIC is done with a request's memory. */
    if (link->failure.status != FERRY_OK && !has_collected &&
        (verbs->chains_done == verbs->chains_made || ferry_expired(verbs->drain_deadline)))
        fail_all(verbs, completed);
    return moved || has_collected || completed->first;
}
