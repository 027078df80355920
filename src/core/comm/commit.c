/*
 * A three-phase commit. The first allgather makes the ranks ready, and the second tells them that all are. A
 * rank that has returned may leave at once, so it returns only when the others can reach the same decision
 * without it: it starts once all are ready, and fails once none is.
 *
 * If the second allgather fails, the lowest rank that has not gone decides, and tells the others. If it goes
 * meanwhile, the next one does, and comes to the same decision if any rank has acted on the first.
 */
#include "core/bootstrap/allgather.h"
#include "core/comm/addresses.h"
#include "core/comm/locality.h"

/* The body of a request. Up to FAILED it is also a rank's state; the last two ask about that state. */
enum step { UNDECIDED, READY, NOT_READY, STARTED, FAILED, IS_READY, HAS_STARTED };

/* The state only rises, only a ready rank starts, and a decision is final. */
static void advance(ferry_comm *comm, enum step to)
{
    uint32_t state = atomic_load(&comm->lifecycle->start_state);
    while (state < to && state < STARTED && (to != STARTED || state == READY) &&
           !atomic_compare_exchange_weak(&comm->lifecycle->start_state, &state, to))
        continue;
}

int ferry_serve_commit(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const uint32_t step = *(const uint32_t *)request;
    const uint32_t state = atomic_load(&comm->lifecycle->start_state);
    (void)reply;
    if (step == NOT_READY || step == STARTED || step == FAILED) {
        advance(comm, step);
        return FERRY_OK;
    }
    if (step != IS_READY && step != HAS_STARTED)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    if (state == STARTED || (state == READY && step == IS_READY))
        return FERRY_OK;
    if (state == FAILED || (state == NOT_READY && step == IS_READY))
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d cannot start", comm->rank);
    return FERRY_AGAIN;
}

static int ask(ferry_comm *comm, int rank, uint32_t step, uint64_t deadline)
{
    const struct ferry_request request = {.kind = FERRY_REQUEST_COMMIT, .data = &step, .bytes = sizeof(step)};
    return ferry_oob_request(comm->oob, rank, &request, deadline);
}

/* One by one and in order, so that the next rank to decide has heard all that any rank has. */
static void tell_later_ranks(ferry_comm *comm, enum step step, uint64_t deadline)
{
    for (int rank = comm->rank + 1; rank < comm->size; rank++)
        ask(comm, rank, step, deadline);
}

/* Rank 0 comes here only if it has let nobody start. */
static int decide(ferry_comm *comm)
{
    const uint64_t deadline = ferry_deadline(comm->timeout_ns);
    int status =
        comm->rank > 0 && atomic_load(&comm->lifecycle->start_state) == READY ? FERRY_OK : FERRY_ERR_REMOTE;
    for (int rank = comm->rank + 1; rank < comm->size && status == FERRY_OK; rank++) {
        status = ask(comm, rank, IS_READY, deadline);
        status = status == FERRY_ERR_PEER_GONE ? FERRY_OK : status;
    }
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    if (status != FERRY_OK)
        tell_later_ranks(comm, NOT_READY, deadline);
    atomic_store(&comm->lifecycle->start_state, status == FERRY_OK ? STARTED : FAILED);
    tell_later_ranks(comm, status == FERRY_OK ? STARTED : FAILED, deadline);
    return ferry_error_raise(&error);
}

/* Asks the lowest rank that is left for its decision. FERRY_ERR_REMOTE if that is to fail. */
static int recover(ferry_comm *comm)
{
    for (int rank = 0;; rank++) {
        const uint32_t state = atomic_load(&comm->lifecycle->start_state);
        if (state >= STARTED)
            return state == STARTED ? FERRY_OK : FERRY_ERR_REMOTE;
        if (rank == comm->rank)
            return decide(comm);
        const int status = ask(comm, rank, HAS_STARTED, ferry_deadline(comm->timeout_ns));
        if (status != FERRY_ERR_PEER_GONE)
            return status;
    }
}

int ferry_commit(ferry_comm *comm, const struct ferry_start_params *params, int status)
{
    struct ferry_error error = {FERRY_OK, ""};
    bool has_agreed = false;
    status = ferry_addresses_settle(comm, status, &has_agreed);
    if (has_agreed && status != FERRY_OK)
        return status;
    status = ferry_locality_share(comm, status);
    if (status != FERRY_OK && (status != FERRY_ERR_PEER_GONE || !ferry_oob_may_have_diverged(comm->oob)))
        return status;
    if (params->parent.agree)
        status = params->parent.agree(params->parent.context, status);
    ferry_error_keep(&error, status);
    advance(comm, status == FERRY_OK ? READY : NOT_READY);
    status = ferry_oob_allgather(comm->oob, ferry_error_raise(&error), NULL, NULL, 0);
    ferry_error_keep(&error, status);
    if (status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_REMOTE)
        status = recover(comm);
    if (status == FERRY_OK)
        atomic_store(&comm->lifecycle->start_state, STARTED);
    return status == FERRY_ERR_REMOTE ? ferry_error_raise(&error) : status;
}
