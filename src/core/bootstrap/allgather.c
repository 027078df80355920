/*
 * An allgather through a leader, the group's first rank. It gathers the contributions and sends every rank
 * the result's status, so it can name who is missing. Long data follows down a tree, or the leader's work
 * would grow with the square of the ranks.
 *
 * The nth call has the same result on all ranks. A rank that times out sends a second contribution, a
 * failure, which cancels its first. If it still gets no result, it is in doubt, and contributes no more until
 * it has that result. If that was a success, this rank has diverged, and it fails all later calls.
 */
#include "core/bootstrap/allgather.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/bootstrap/agreement.h"
#include "core/bootstrap/oob_private.h"

enum { MOST_DIRECT_BYTES = 1024 };

struct round {
    struct ferry_oob *oob;
    enum ferry_message_type type;
    struct ferry_group group;
    char *all;
    size_t bytes;       /* of each rank */
    bool has_addresses; /* the contributions say where the ranks listen */
};

static int rank_at(const struct round *round, int index)
{
    return round->group.ranks ? round->group.ranks[index] : index;
}

static struct ferry_header header_of(const struct round *round, size_t bytes)
{
    return (struct ferry_header){round->type, FERRY_OK, round->group.tag, bytes};
}

static size_t total_bytes(const struct round *round)
{
    return (size_t)round->group.size * round->bytes;
}

/* Whom the rank at `index` gets the data from. */
static int parent_of(const struct round *round, int index)
{
    return total_bytes(round) > MOST_DIRECT_BYTES ? (index - 1) / FERRY_FAN_OUT : 0;
}

/* What the leader sends with a success: the data, or else the parent's address, so that its exit shows. */
static size_t result_bytes(const struct round *round, int parent)
{
    return parent == 0 ? total_bytes(round) : round->has_addresses ? round->bytes : 0;
}

/* A follower's deadline, which outlasts the leader's. */
static uint64_t deadline_after(const struct round *round, uint64_t grace_ns)
{
    return ferry_deadline(ferry_time_add(round->oob->config.timeout_ns, grace_ns));
}

static int receive(const struct round *round, int index, uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = header_of(round, FERRY_MAX_MESSAGE);
    return ferry_oob_receive(round->oob, rank_at(round, index), &wanted, deadline, message);
}

/* ---- The leader ---- */

/* A rank's failure does not end this, so that every rank has a socket when the result goes out. */
static int gather(const struct round *round, const struct ferry_error *own, const void *mine)
{
    const struct ferry_header any = header_of(round, 0);
    struct ferry_agreement agreement = {rank_at(round, 0), *own,         mine,
                                        round->all,        round->bytes, .fail_remote = ferry_fail_remote};
    agreement.deadline = ferry_oob_gather_deadline(round->oob, &any);
    ferry_agreement_add_own(&agreement, 0);
    for (int index = 1; index < round->group.size; index++) {
        struct ferry_message *message = NULL;
        const int status = receive(round, index, agreement.deadline, &message);
        ferry_agreement_add(&agreement, index, rank_at(round, index), status, message);
    }
    int status = ferry_agreement_result(&agreement);
    for (int index = 1; index < round->group.size; index++) {
        struct ferry_message *cancel = ferry_oob_poll(round->oob, rank_at(round, index), &any);
        if (cancel && status == FERRY_OK)
            status = ferry_fail_remote(cancel->peer, cancel->header.code, cancel->data);
        ferry_message_destroy(cancel);
    }
    return status;
}

/* A rank that goes after it has contributed is missed in the next call. */
static int lead(const struct round *round, const struct ferry_error *own, const void *mine)
{
    struct ferry_error result = {FERRY_OK, ""};
    const int status = gather(round, own, mine);
    const uint64_t deadline = deadline_after(round, 0);
    ferry_error_keep(&result, status);
    /* The others learn of this rank's abort by its own message, and report it as an exit. */
    for (int index = 1; index < round->group.size && status != FERRY_ERR_ABORTED; index++) {
        const int rank = rank_at(round, index);
        const int parent = parent_of(round, index);
        const struct ferry_header header = header_of(round, result_bytes(round, parent));
        const char *data = parent > 0 ? round->all + (size_t)parent * round->bytes : round->all;
        if (status != FERRY_OK)
            ferry_oob_post_status(round->oob, rank, header, &result);
        else if (ferry_oob_send(round->oob, rank, header, data, deadline) == FERRY_ERR_MEMORY)
            ferry_error_keep(&result, FERRY_ERR_MEMORY);
    }
    return ferry_error_raise(&result);
}

/* ---- The followers ---- */

/* Data that there is no memory to send becomes a failure, whose reason is short. */
static int contribute(const struct round *round, struct ferry_error own, const void *mine)
{
    const struct ferry_header header = header_of(round, round->bytes);
    const uint64_t deadline = deadline_after(round, 0);
    if (own.status == FERRY_OK) {
        const int status = ferry_oob_try_send(round->oob, rank_at(round, 0), header, mine, deadline);
        if (status != FERRY_ERR_MEMORY)
            return status;
        ferry_error_keep(&own, status);
    }
    return ferry_agreement_send(round->oob, rank_at(round, 0), header, NULL, &own, deadline);
}

static void cancel_contribution(const struct round *round)
{
    struct ferry_error error = {FERRY_ERR_TIMEOUT, ""};
    snprintf(error.reason, sizeof(error.reason), "it gave up on rank %d at the deadline (FERRY_TIMEOUT_MS)",
             rank_at(round, 0));
    ferry_oob_post_status(round->oob, rank_at(round, 0), header_of(round, 0), &error);
}

/* The result may cross the cancellation, so half of the grace is kept for that. */
static int await_result(const struct round *round, int sent, struct ferry_message **result)
{
    /* The leader may have sent its result before it went. */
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

static int receive_from_parent(const struct round *round, int parent)
{
    struct ferry_message *message = NULL;
    if (round->has_addresses)
        ferry_oob_set_addresses(round->oob, parent, *(const struct ferry_address_list *)round->all);
    int status = receive(round, parent, deadline_after(round, FERRY_GRACE_NS), &message);
    if (status == FERRY_OK)
        status = ferry_message_unpack(message, round->all, total_bytes(round));
    ferry_message_destroy(message);
    return status;
}

/* Sends this rank's children the data, or the failure to get it. */
static int forward(const struct round *round, int status)
{
    const struct ferry_group *group = &round->group;
    struct ferry_error got = {FERRY_OK, ""};
    if (round->has_addresses && status != FERRY_OK)
        return status; /* the children's addresses are in the data */
    for (int rank = 1; round->has_addresses && rank < group->size; rank++)
        ferry_oob_set_addresses(round->oob, rank, ((const struct ferry_address_list *)round->all)[rank]);
    ferry_error_keep(&got, status);
    struct ferry_error error = got;
    const uint64_t deadline = status == FERRY_OK ? deadline_after(round, 0) : ferry_deadline(FERRY_GRACE_NS);
    for (int child = group->index * FERRY_FAN_OUT + 1;
         child < group->size && parent_of(round, child) == group->index; child++) {
        const int sent =
            ferry_agreement_send(round->oob, rank_at(round, child), header_of(round, total_bytes(round)),
                                 round->all, &got, deadline);
        ferry_error_keep(&error, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    return ferry_error_raise(&error);
}

static void set_in_doubt(struct ferry_oob *oob, uint64_t in_doubt)
{
    pthread_mutex_lock(&oob->lock);
    oob->in_doubt = in_doubt;
    pthread_mutex_unlock(&oob->lock);
}

static int follow(const struct round *round, const struct ferry_error *own, const void *mine)
{
    const bool is_among_all = round->type == FERRY_MESSAGE_COLLECTIVE;
    const int parent = parent_of(round, round->group.index);
    struct ferry_message *result = NULL;
    int status = await_result(round, contribute(round, *own, mine), &result);
    const bool has_succeeded = result && result->header.code == FERRY_OK;
    if (result)
        status = ferry_message_unpack(result, round->all, result_bytes(round, parent));
    else if (is_among_all)
        set_in_doubt(round->oob, round->group.tag + 1);
    ferry_message_destroy(result);
    if (has_succeeded) {
        status =
            forward(round, status == FERRY_OK && parent > 0 ? receive_from_parent(round, parent) : status);
        if (status != FERRY_OK && is_among_all)
            ferry_oob_mark_diverged(round->oob);
    } else if (status == FERRY_ERR_PEER_GONE) {
        /* An exit is final, and ferry_oob_fail_early() reports it only for the first call that it fails. */
        if (is_among_all)
            ferry_error_keep(&round->oob->fatal, status);
        /* If only this rank has lost its socket, the children have had a success and wait for the data. */
        status = forward(round, status);
    }
    return status;
}

/* The result names this rank's own failure as it would any other's. */
static int run(struct round round, const struct ferry_error *own, const void *mine)
{
    round.bytes = own->status == FERRY_OK ? round.bytes : 0;
    return round.group.index == 0 ? lead(&round, own, mine) : follow(&round, own, mine);
}

static int check_size(const struct round *round)
{
    if (round->bytes > FERRY_MAX_MESSAGE / (size_t)round->group.size)
        return ferry_fail(FERRY_ERR_LIMIT, "%d times %zu bytes is over the limit of 1 GiB for an allgather",
                          round->group.size, round->bytes);
    return FERRY_OK;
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

/* ---- The sequence of allgathers among all ranks ---- */

void ferry_oob_mark_diverged(struct ferry_oob *oob)
{
    oob->diverged.status = FERRY_ERR_MISMATCH;
    snprintf(oob->diverged.reason, sizeof(oob->diverged.reason),
             "an earlier collective call failed on rank %d after it had succeeded on others, so no more can "
             "be made; shrink the communicator to go on",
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
    if (status == FERRY_ERR_TIMEOUT)
        cancel_contribution(round); /* so that rank 0 does not wait for this rank in the present call */
    if (status != FERRY_OK)
        return status;
    if (result->header.code == FERRY_OK)
        ferry_oob_mark_diverged(round->oob);
    if (result->header.code == FERRY_ERR_PEER_GONE)
        ferry_error_keep(&round->oob->fatal, ferry_message_unpack(result, NULL, 0));
    ferry_message_destroy(result);
    set_in_doubt(round->oob, 0);
    return ferry_error_raise(&round->oob->fatal);
}

/* Drops the round's unread messages. The control thread drops those that come later. */
static void finish(const struct round *round)
{
    struct ferry_oob *oob = round->oob;
    const struct ferry_header late = header_of(round, 0);
    const int senders = round->group.index == 0 ? round->group.size : 1;
    pthread_mutex_lock(&oob->lock);
    oob->finished = round->group.tag + 1;
    for (int rank = 0; rank < senders && oob->in_doubt != oob->finished; rank++)
        while (ferry_inbox_find(&oob->peers[rank], &late))
            ferry_message_destroy(ferry_inbox_take(&oob->peers[rank], &late));
    pthread_mutex_unlock(&oob->lock);
}

static int among_all(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes,
                     bool has_addresses)
{
    const struct ferry_group group = {NULL, oob->config.self.size, oob->config.self.rank, oob->collectives++};
    const struct round round = {oob, FERRY_MESSAGE_COLLECTIVE, group, all, bytes, has_addresses};
    struct ferry_error own = {FERRY_OK, ""};
    ferry_error_keep(&own, status == FERRY_OK ? check_size(&round) : status);
    status = ferry_error_raise(&oob->fatal);
    if (status == FERRY_OK && oob->in_doubt != 0)
        status = resolve_doubt(&round);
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

int ferry_oob_exchange_addresses(struct ferry_oob *oob, int status, const struct ferry_address_list *mine)
{
    struct ferry_address_list *all = calloc((size_t)oob->config.self.size, sizeof(*all));
    status = among_all(oob, all ? status : ferry_fail_memory("a communicator"), mine, all, sizeof(*all),
                       all != NULL);
    free(all);
    return status;
}

uint64_t ferry_oob_allgather_count(const struct ferry_oob *oob)
{
    return oob->collectives;
}

void ferry_oob_fail_early(struct ferry_oob *oob, int peer)
{
    pthread_mutex_lock(&oob->lock);
    const uint64_t next = oob->peers[peer].next_allgather;
    const uint64_t tag = MAX(next, oob->finished);
    pthread_mutex_unlock(&oob->lock);
    if (oob->config.self.rank != 0 || ferry_oob_is_added_peer(oob, peer) ||
        (oob->failed_early != 0 && oob->failed_early <= tag + 1))
        return;
    oob->failed_early = tag + 1;
    const struct ferry_header header = {.type = FERRY_MESSAGE_COLLECTIVE, .tag = tag};
    struct ferry_error result = {FERRY_ERR_PEER_GONE, ""};
    snprintf(result.reason, sizeof(result.reason),
             "rank %d has exited, or has aborted or destroyed its communicator", peer);
    for (int rank = 1; rank < oob->config.self.size; rank++)
        if (rank != peer)
            ferry_oob_post_status(oob, rank, header, &result);
}
