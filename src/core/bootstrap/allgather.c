/*
 * The OOB layer's one collective. Rank 0 gathers the parts and gives every rank its verdict, so it can name
 * who is missing. A long result follows down a tree, or rank 0's work would grow with the square of the
 * ranks.
 *
 * The nth call has the same error on all ranks. A rank that tires of waiting sends a second part, a
 * failure, which cancels its first. If even then it hears no verdict, it is in doubt, and brings no further
 * part until it has that verdict. If that was good, this rank has missed a call, and it fails all later ones.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/allgather.h"
#include "core/bootstrap/inbox.h"
#include "core/bootstrap/missing_ranks.h"

enum { MOST_DIRECT_BYTES = 1024 };

struct round {
    struct ferry_oob *oob;
    enum ferry_message_type type;
    struct ferry_group group; /* a "rank" in this file is a place in it, except in messages */
    char *all;
    size_t bytes;       /* of each rank */
    bool has_addresses; /* the parts say where the ranks listen */
};

static int peer_at(const struct round *round, int rank)
{
    return round->group.ranks ? round->group.ranks[rank] : rank;
}

static struct ferry_header header_of(const struct round *round, int status, size_t bytes)
{
    return (struct ferry_header){round->type, status, round->group.tag, bytes};
}

static size_t total_bytes(const struct round *round)
{
    return (size_t)round->group.size * round->bytes;
}

/* The rank that hands the result to this one. */
static int source_of(const struct round *round, int rank)
{
    return total_bytes(round) > MOST_DIRECT_BYTES ? (rank - 1) / FERRY_FAN_OUT : 0;
}

/* What goes with a good verdict: the result, or where its source listens, so that its exit would show. */
static size_t result_bytes(const struct round *round, int source)
{
    return source == 0 ? total_bytes(round) : round->has_addresses ? round->bytes : 0;
}

static void learn_addresses(const struct round *round)
{
    const struct ferry_address *all = round->has_addresses ? (const void *)round->all : NULL;
    for (int rank = 1; all && rank < round->group.size; rank++)
        ferry_oob_set_address(round->oob, rank, all[rank]);
}

static int receive(const struct round *round, int rank, uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = header_of(round, FERRY_OK, FERRY_MAX_MESSAGE);
    return ferry_oob_receive(round->oob, peer_at(round, rank), &wanted, deadline, message);
}

/* A timeout stays one, so that ranks which try again after a timeout all do. */
static int failure_of(int peer, int status, const char *reason)
{
    return ferry_fail(status == FERRY_ERR_TIMEOUT ? status : FERRY_ERR_REMOTE, "rank %d failed: %s", peer,
                      reason);
}

static int take_contribution(const struct round *round, int rank, struct ferry_message *contribution)
{
    int status = FERRY_OK;
    if (contribution->header.code != FERRY_OK)
        status = failure_of(contribution->peer, contribution->header.code, contribution->data);
    else if (contribution->header.bytes != round->bytes)
        status = ferry_fail(
            FERRY_ERR_ARGUMENT, "rank %d brought %zu bytes to a collective call, and rank %d brought %zu",
            contribution->peer, (size_t)contribution->header.bytes, peer_at(round, 0), round->bytes);
    else if (round->bytes > 0)
        memcpy(round->all + (size_t)rank * round->bytes, contribution->data, round->bytes);
    ferry_message_destroy(contribution);
    return status;
}

/* A rank's failure does not end the gathering, so that every rank has a socket when the verdict goes out. */
static void gather(const struct round *round, struct ferry_error *result)
{
    const struct ferry_header wanted = header_of(round, FERRY_OK, 0);
    uint64_t deadline = ferry_oob_gather_deadline(round->oob, &wanted);
    struct ferry_missing_ranks missing = {0, ""};
    for (int rank = 1; rank < round->group.size; rank++) {
        struct ferry_message *contribution = NULL;
        const int status = receive(round, rank, deadline, &contribution);
        /* An exit comes first, since the other failures may be its effects. */
        if (status == FERRY_ERR_PEER_GONE && result->status != status) {
            result->status = FERRY_OK;
            deadline = 0;
        }
        if (status == FERRY_ERR_TIMEOUT)
            ferry_missing_ranks_add(&missing, peer_at(round, rank));
        else
            ferry_error_keep(result,
                             status == FERRY_OK ? take_contribution(round, rank, contribution) : status);
    }
    ferry_error_keep(result, ferry_missing_ranks_check(&missing));
    for (int rank = 1; rank < round->group.size; rank++) {
        struct ferry_message *cancellation = ferry_oob_poll(round->oob, peer_at(round, rank), &wanted);
        if (cancellation)
            ferry_error_keep(result,
                             failure_of(cancellation->peer, cancellation->header.code, cancellation->data));
        ferry_message_destroy(cancellation);
    }
}

/* A rank that goes away now has done its part, and will be missed in the next call. */
static int broadcast(const struct round *round)
{
    const uint64_t deadline = ferry_deadline(round->oob->config.timeout_ns);
    struct ferry_error error = {FERRY_OK, ""};
    for (int rank = 1; rank < round->group.size; rank++) {
        const int source = source_of(round, rank);
        const int sent = ferry_oob_send(
            round->oob, peer_at(round, rank), header_of(round, FERRY_OK, result_bytes(round, source)),
            source > 0 ? round->all + (size_t)source * round->bytes : round->all, deadline);
        ferry_error_keep(&error, sent == FERRY_ERR_MEMORY ? sent : FERRY_OK);
    }
    return ferry_error_raise(&error);
}

static int lead(const struct round *round, int own_status, const void *mine)
{
    struct ferry_error result = {FERRY_OK, ""};
    if (own_status != FERRY_OK)
        ferry_error_keep(&result, failure_of(peer_at(round, 0), own_status, ferry_last_error()));
    else if (round->bytes > 0)
        memmove(round->all, mine, round->bytes);
    gather(round, &result);

    if (result.status == FERRY_OK)
        return broadcast(round);
    for (int rank = 1; rank < round->group.size; rank++)
        ferry_oob_post(round->oob, peer_at(round, rank),
                       header_of(round, result.status, strlen(result.reason)), result.reason, -1);
    return ferry_error_raise(&result);
}

/* Takes the message. */
static int take_result(const struct round *round, struct ferry_message *result, size_t bytes)
{
    int status = FERRY_OK;
    if (result->header.code != FERRY_OK)
        status = ferry_fail(result->header.code, "%s", result->data);
    else if (result->header.bytes != bytes)
        status = ferry_fail(FERRY_ERR_DENIED, "the result from rank %d is malformed", result->peer);
    else if (bytes > 0)
        memcpy(round->all, result->data, bytes);
    ferry_message_destroy(result);
    return status;
}

static uint64_t deadline_after(const struct round *round, uint64_t grace_ns)
{
    return ferry_deadline(ferry_time_add(round->oob->config.timeout_ns, grace_ns));
}

static void cancel_contribution(const struct round *round)
{
    char reason[80];
    const int length =
        snprintf(reason, sizeof(reason), "it gave up on rank %d at the deadline (FERRY_TIMEOUT_MS)",
                 peer_at(round, 0));
    ferry_oob_post(round->oob, peer_at(round, 0), header_of(round, FERRY_ERR_TIMEOUT, (size_t)length), reason,
                   -1);
}

/* A verdict may cross the cancellation, so half of the grace is kept for that. */
static int await_result(const struct round *round, int sent, struct ferry_message **result)
{
    /* Rank 0 may have left its verdict and gone. */
    const bool waits = sent == FERRY_OK || sent == FERRY_ERR_PEER_GONE;
    const int status = waits ? receive(round, 0, deadline_after(round, FERRY_GRACE_NS / 2), result) : sent;
    if (status != FERRY_ERR_TIMEOUT)
        return status;
    struct ferry_error timeout = {FERRY_OK, ""};
    ferry_error_keep(&timeout, status);
    cancel_contribution(round);
    return receive(round, 0, ferry_deadline(FERRY_GRACE_NS / 2), result) == FERRY_OK
               ? FERRY_OK
               : ferry_error_raise(&timeout);
}

/* Hands on the result, or the failure to get it. */
static int forward(const struct round *round, int status)
{
    struct ferry_oob *oob = round->oob;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    if (status == FERRY_OK)
        learn_addresses(round);
    const struct ferry_header header =
        header_of(round, status, status == FERRY_OK ? total_bytes(round) : strlen(error.reason));
    const uint64_t deadline = ferry_deadline(status == FERRY_OK ? oob->config.timeout_ns : FERRY_GRACE_NS);
    const struct ferry_group *group = &round->group;
    for (int rank = group->index * FERRY_FAN_OUT + 1;
         rank < group->size && source_of(round, rank) == group->index; rank++) {
        if (status != FERRY_OK && round->has_addresses)
            break;
        const int sent = ferry_oob_send(oob, peer_at(round, rank), header,
                                        status == FERRY_OK ? round->all : error.reason, deadline);
        ferry_error_keep(&error, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    return ferry_error_raise(&error);
}

/* A part that there is no memory for becomes a failure, whose reason is short. */
static int send_contribution(const struct round *round, int status, const void *mine)
{
    const int leader = peer_at(round, 0);
    const uint64_t deadline = ferry_deadline(round->oob->config.timeout_ns);
    if (status == FERRY_OK) {
        status =
            ferry_oob_try_send(round->oob, leader, header_of(round, FERRY_OK, round->bytes), mine, deadline);
        if (status != FERRY_ERR_MEMORY)
            return status;
    }
    return ferry_oob_send(round->oob, leader, header_of(round, status, strlen(ferry_last_error())),
                          ferry_last_error(), deadline);
}

static int take_forwarded(const struct round *round, int source)
{
    struct ferry_message *result = NULL;
    if (round->has_addresses)
        ferry_oob_set_address(round->oob, source, *(const struct ferry_address *)round->all);
    const int status = receive(round, source, deadline_after(round, FERRY_GRACE_NS), &result);
    return status == FERRY_OK ? take_result(round, result, total_bytes(round)) : status;
}

static int accept_result(const struct round *round, struct ferry_message *result)
{
    const int source = source_of(round, round->group.index);
    const bool is_good = result->header.code == FERRY_OK;
    int status = take_result(round, result, result_bytes(round, source));
    if (!is_good)
        return status;
    status = forward(round, status == FERRY_OK && source > 0 ? take_forwarded(round, source) : status);
    if (status != FERRY_OK && round->type == FERRY_MESSAGE_COLLECTIVE)
        ferry_oob_mark_diverged(round->oob);
    return status;
}

static void set_in_doubt(struct ferry_oob *oob, uint64_t in_doubt)
{
    pthread_mutex_lock(&oob->lock);
    oob->in_doubt = in_doubt;
    pthread_mutex_unlock(&oob->lock);
}

static int follow(const struct round *round, int own_status, const void *mine)
{
    const bool is_among_all = round->type == FERRY_MESSAGE_COLLECTIVE;
    struct ferry_message *result = NULL;
    int status = await_result(round, send_contribution(round, own_status, mine), &result);
    const bool is_good = result && result->header.code == FERRY_OK;
    if (result)
        status = accept_result(round, result);
    else if (is_among_all)
        set_in_doubt(round->oob, round->group.tag + 1);
    if (is_good || status != FERRY_ERR_PEER_GONE)
        return status;
    /* A rank that has gone stays so, and rank 0 foretells only the first allgather that misses it. */
    if (is_among_all)
        ferry_error_keep(&round->oob->fatal, status);
    /* If only this rank's socket is lost, the others have had a good verdict. */
    return forward(round, status);
}

/* ---- From one allgather to the next ---- */

void ferry_oob_mark_diverged(struct ferry_oob *oob)
{
    if (oob->diverged.status != FERRY_OK)
        return;
    oob->diverged.status = FERRY_ERR_MISMATCH;
    snprintf(
        oob->diverged.reason, sizeof(oob->diverged.reason),
        "an earlier collective call failed on rank %d after it had succeeded on others, so no more can be "
        "made; shrink the communicator to go on",
        oob->config.self.rank);
}

bool ferry_oob_may_have_diverged(const struct ferry_oob *oob)
{
    return oob->in_doubt != 0 || oob->diverged.status != FERRY_OK;
}

static int resolve_doubt(const struct round *round)
{
    struct round earlier = *round;
    struct ferry_message *result = NULL;
    earlier.group.tag = round->oob->in_doubt - 1;
    const int status = receive(&earlier, 0, deadline_after(round, FERRY_GRACE_NS), &result);
    if (status != FERRY_OK)
        return status;
    if (result->header.code == FERRY_OK)
        ferry_oob_mark_diverged(round->oob);
    if (result->header.code == FERRY_ERR_PEER_GONE)
        ferry_error_keep(&round->oob->fatal, ferry_fail(FERRY_ERR_PEER_GONE, "%s", result->data));
    ferry_message_destroy(result);
    set_in_doubt(round->oob, 0);
    return ferry_error_raise(&round->oob->fatal);
}

/* Whether this rank can take part. If not, rank 0 does not wait for it: it is told, or knows of the exit. */
static int catch_up(const struct round *round)
{
    int status = ferry_error_raise(&round->oob->fatal);
    if (status == FERRY_OK && round->oob->in_doubt != 0)
        status = resolve_doubt(round);
    if (status == FERRY_ERR_TIMEOUT)
        cancel_contribution(round);
    return status;
}

static void finish(const struct round *round)
{
    struct ferry_oob *oob = round->oob;
    const struct ferry_header late = header_of(round, FERRY_OK, 0);
    const int senders = round->group.index == 0 ? round->group.size : 1;
    pthread_mutex_lock(&oob->lock);
    oob->finished = round->group.tag + 1;
    for (int rank = 0; rank < senders && oob->in_doubt != oob->finished; rank++)
        while (ferry_inbox_find(&oob->peers[rank], &late))
            ferry_message_destroy(ferry_inbox_take(&oob->peers[rank], &late));
    pthread_mutex_unlock(&oob->lock);
}

static int check_size(const struct round *round)
{
    if (round->bytes > FERRY_MAX_MESSAGE / (size_t)round->group.size)
        return ferry_fail(FERRY_ERR_LIMIT, "%d times %zu bytes is over the limit of 1 GiB for an allgather",
                          round->group.size, round->bytes);
    return FERRY_OK;
}

/* Returns the verdict, in which this rank's own failure is that of any rank. */
static int run(struct round round, const struct ferry_error *own, const void *mine)
{
    const int status = ferry_error_raise(own);
    round.bytes = status == FERRY_OK ? round.bytes : 0;
    return round.group.index == 0 ? lead(&round, status, mine) : follow(&round, status, mine);
}

static int among_all(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes,
                     bool has_addresses)
{
    const struct ferry_group all_ranks = {NULL, oob->config.self.size, oob->config.self.rank,
                                          oob->collectives++};
    const struct round round = {oob, FERRY_MESSAGE_COLLECTIVE, all_ranks, all, bytes, has_addresses};
    struct ferry_error own = {FERRY_OK, ""};
    ferry_error_keep(&own, status == FERRY_OK ? check_size(&round) : status);
    status = catch_up(&round);
    const bool has_diverged = oob->diverged.status != FERRY_OK;
    if (status == FERRY_OK)
        status = run(round, has_diverged ? &oob->diverged : &own, mine);
    if (has_diverged && status != FERRY_ERR_PEER_GONE)
        status = ferry_error_raise(&oob->diverged);
    ferry_error_keep(&own, status);
    finish(&round);
    return ferry_error_raise(&own);
}

int ferry_oob_allgather(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes)
{
    return among_all(oob, status, mine, all, bytes, false);
}

uint64_t ferry_oob_allgather_count(const struct ferry_oob *oob)
{
    return oob->collectives;
}

void ferry_oob_fail_early(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    const uint64_t tag =
        oob->peers[peer].next_allgather > oob->finished ? oob->peers[peer].next_allgather : oob->finished;
    pthread_mutex_unlock(&oob->lock);
    if (oob->config.self.rank != 0 || ferry_oob_is_added_peer(oob, peer) ||
        (oob->failed_early != 0 && oob->failed_early <= tag + 1))
        return;
    oob->failed_early = tag + 1;
    ferry_set_error("rank %d has exited, or has aborted or destroyed its communicator", peer);
    const struct ferry_header result = {FERRY_MESSAGE_COLLECTIVE, FERRY_ERR_PEER_GONE, tag,
                                        strlen(ferry_last_error())};
    for (int rank = 1; rank < oob->config.self.size; rank++)
        if (rank != peer)
            ferry_oob_post(oob, rank, result, ferry_last_error(), -1);
}

int ferry_oob_group_allgather(struct ferry_oob *oob, struct ferry_group *group, int status, const void *mine,
                              void *all, size_t bytes)
{
    const struct round round = {oob, FERRY_MESSAGE_SPLIT, *group, all, bytes, false};
    struct ferry_error own = {FERRY_OK, ""};
    group->tag++;
    ferry_error_keep(&own, status == FERRY_OK ? check_size(&round) : status);
    ferry_error_keep(&own, run(round, &own, mine));
    return ferry_error_raise(&own);
}

int ferry_oob_exchange_addresses(struct ferry_oob *oob, int status, const struct ferry_address *mine)
{
    struct ferry_address *all = calloc((size_t)oob->config.self.size, sizeof(*all));
    status = among_all(oob, all ? status : ferry_fail_memory("a communicator"), mine, all,
                       all ? sizeof(*all) : 0, true);
    free(all);
    return status;
}
