/*
 * The mesh's one collective. Rank 0 gathers the parts and gives every rank its verdict, so it can name who is
 * missing. A long result follows down a tree, or rank 0's work would grow with the square of the ranks.
 *
 * The nth call has the same outcome on all ranks. A rank that tires of waiting sends a second part, a
 * failure, which cancels its first. If even then it hears no verdict, it is in doubt, and brings no further
 * part until it has that verdict. If that was good, this rank has missed a call, and it fails all later ones.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/inbox.h"
#include "core/bootstrap/missing_ranks.h"

enum { MOST_DIRECT_BYTES = 1024 };

struct round {
    struct ferry_mesh *mesh;
    enum ferry_message_type type;
    struct ferry_circle circle; /* a "rank" in this file is a place in it, except in messages */
    char *all;
    size_t bytes;       /* of each rank */
    bool has_addresses; /* the parts say where the ranks listen */
};

static int peer_at(const struct round *round, int rank)
{
    return round->circle.ranks ? round->circle.ranks[rank] : rank;
}

static struct ferry_header header_of(const struct round *round, int status, size_t bytes)
{
    return (struct ferry_header){round->type, status, round->circle.tag, bytes};
}

static size_t total_bytes(const struct round *round)
{
    return (size_t)round->circle.size * round->bytes;
}

/* The rank that hands the result to this one. */
static int source_of(const struct round *round, int rank)
{
    return total_bytes(round) > MOST_DIRECT_BYTES ? (rank - 1) / FERRY_FAN_OUT : 0;
}

/* What goes with a good verdict: the result, or where its source listens, so that its exit would show. */
static size_t verdict_bytes(const struct round *round, int source)
{
    return source == 0 ? total_bytes(round) : round->has_addresses ? round->bytes : 0;
}

static void learn_addresses(const struct round *round)
{
    const struct ferry_address *all = round->has_addresses ? (const void *)round->all : NULL;
    for (int rank = 1; all && rank < round->circle.size; rank++)
        ferry_mesh_set_address(round->mesh, rank, all[rank]);
}

static int receive(const struct round *round, int rank, uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = header_of(round, FERRY_OK, FERRY_MAX_MESSAGE);
    return ferry_mesh_receive(round->mesh, peer_at(round, rank), &wanted, deadline, message);
}

/* A timeout stays one, so that ranks which try again after a timeout all do. */
static int failure_of(int peer, int status, const char *reason)
{
    return ferry_fail(status == FERRY_ERR_TIMEOUT ? status : FERRY_ERR_REMOTE, "rank %d failed: %s", peer,
                      reason);
}

static int take_part(const struct round *round, int rank, struct ferry_message *part)
{
    int status = FERRY_OK;
    if (part->header.code != FERRY_OK)
        status = failure_of(part->peer, part->header.code, part->data);
    else if (part->header.bytes != round->bytes)
        status = ferry_fail(FERRY_ERR_ARGUMENT,
                            "rank %d brought %zu bytes to a collective call, and rank %d brought %zu",
                            part->peer, (size_t)part->header.bytes, peer_at(round, 0), round->bytes);
    else if (round->bytes > 0)
        memcpy(round->all + (size_t)rank * round->bytes, part->data, round->bytes);
    ferry_message_destroy(part);
    return status;
}

/* A rank's failure does not end the gathering, so that every rank has a line when the verdict goes out. */
static void gather(const struct round *round, struct ferry_outcome *verdict)
{
    const struct ferry_header wanted = header_of(round, FERRY_OK, 0);
    uint64_t deadline =
        ferry_time_add(ferry_mesh_first_arrival(round->mesh, &wanted), round->mesh->config.timeout_ns);
    struct ferry_absentees absentees = {0, ""};
    for (int rank = 1; rank < round->circle.size; rank++) {
        struct ferry_message *part = NULL;
        const int status = receive(round, rank, deadline, &part);
        /* An exit comes first, since the other failures may be its effects. */
        if (status == FERRY_ERR_PEER_GONE && verdict->status != status) {
            verdict->status = FERRY_OK;
            deadline = 0;
        }
        if (status == FERRY_ERR_TIMEOUT)
            ferry_absentees_add(&absentees, peer_at(round, rank));
        else
            ferry_outcome_keep(verdict, status == FERRY_OK ? take_part(round, rank, part) : status);
    }
    ferry_outcome_keep(verdict, ferry_absentees_check(&absentees));
    for (int rank = 1; rank < round->circle.size; rank++) {
        struct ferry_message *cancellation = ferry_mesh_poll(round->mesh, peer_at(round, rank), &wanted);
        if (cancellation)
            ferry_outcome_keep(verdict,
                               failure_of(cancellation->peer, cancellation->header.code, cancellation->data));
        ferry_message_destroy(cancellation);
    }
}

/* A rank that goes away now has done its part, and will be missed in the next call. */
static int hand_out(const struct round *round)
{
    const uint64_t deadline = ferry_deadline(round->mesh->config.timeout_ns);
    struct ferry_outcome outcome = {FERRY_OK, ""};
    for (int rank = 1; rank < round->circle.size; rank++) {
        const int source = source_of(round, rank);
        const int sent = ferry_mesh_send(
            round->mesh, peer_at(round, rank), header_of(round, FERRY_OK, verdict_bytes(round, source)),
            source > 0 ? round->all + (size_t)source * round->bytes : round->all, deadline);
        ferry_outcome_keep(&outcome, sent == FERRY_ERR_MEMORY ? sent : FERRY_OK);
    }
    return ferry_outcome_raise(&outcome);
}

static int lead(const struct round *round, int own_status, const void *mine)
{
    struct ferry_outcome verdict = {FERRY_OK, ""};
    if (own_status != FERRY_OK)
        ferry_outcome_keep(&verdict, failure_of(peer_at(round, 0), own_status, ferry_last_error()));
    else if (round->bytes > 0)
        memmove(round->all, mine, round->bytes);
    gather(round, &verdict);

    if (verdict.status == FERRY_OK)
        return hand_out(round);
    for (int rank = 1; rank < round->circle.size; rank++)
        ferry_mesh_post(round->mesh, peer_at(round, rank),
                        header_of(round, verdict.status, strlen(verdict.reason)), verdict.reason, -1);
    return ferry_outcome_raise(&verdict);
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
    return ferry_deadline(ferry_time_add(round->mesh->config.timeout_ns, grace_ns));
}

static void cancel_part(const struct round *round)
{
    char reason[80];
    const int length =
        snprintf(reason, sizeof(reason), "it gave up on rank %d at the deadline (FERRY_TIMEOUT_MS)",
                 peer_at(round, 0));
    ferry_mesh_post(round->mesh, peer_at(round, 0), header_of(round, FERRY_ERR_TIMEOUT, (size_t)length),
                    reason, -1);
}

/* A verdict may cross the cancellation, so half of the grace is kept for that. */
static int await_verdict(const struct round *round, int sent, struct ferry_message **verdict)
{
    /* Rank 0 may have left its verdict and gone. */
    const bool waits = sent == FERRY_OK || sent == FERRY_ERR_PEER_GONE;
    const int status = waits ? receive(round, 0, deadline_after(round, FERRY_GRACE_NS / 2), verdict) : sent;
    if (status != FERRY_ERR_TIMEOUT)
        return status;
    struct ferry_outcome timeout = {FERRY_OK, ""};
    ferry_outcome_keep(&timeout, status);
    cancel_part(round);
    return receive(round, 0, ferry_deadline(FERRY_GRACE_NS / 2), verdict) == FERRY_OK
               ? FERRY_OK
               : ferry_outcome_raise(&timeout);
}

/* Hands on the result, or the failure to get it. */
static int relay(const struct round *round, int status)
{
    struct ferry_mesh *mesh = round->mesh;
    struct ferry_outcome outcome = {FERRY_OK, ""};
    ferry_outcome_keep(&outcome, status);
    if (status == FERRY_OK)
        learn_addresses(round);
    const struct ferry_header header =
        header_of(round, status, status == FERRY_OK ? total_bytes(round) : strlen(outcome.reason));
    const uint64_t deadline = ferry_deadline(status == FERRY_OK ? mesh->config.timeout_ns : FERRY_GRACE_NS);
    const struct ferry_circle *circle = &round->circle;
    for (int rank = circle->place * FERRY_FAN_OUT + 1;
         rank < circle->size && source_of(round, rank) == circle->place; rank++) {
        if (status != FERRY_OK && round->has_addresses)
            break;
        const int sent = ferry_mesh_send(mesh, peer_at(round, rank), header,
                                         status == FERRY_OK ? round->all : outcome.reason, deadline);
        ferry_outcome_keep(&outcome, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    return ferry_outcome_raise(&outcome);
}

/* A part that there is no memory for becomes a failure, whose reason is short. */
static int send_part(const struct round *round, int status, const void *mine)
{
    const int leader = peer_at(round, 0);
    const uint64_t deadline = ferry_deadline(round->mesh->config.timeout_ns);
    if (status == FERRY_OK) {
        status = ferry_mesh_try_send(round->mesh, leader, header_of(round, FERRY_OK, round->bytes), mine,
                                     deadline);
        if (status != FERRY_ERR_MEMORY)
            return status;
    }
    return ferry_mesh_send(round->mesh, leader, header_of(round, status, strlen(ferry_last_error())),
                           ferry_last_error(), deadline);
}

static int take_relayed(const struct round *round, int source)
{
    struct ferry_message *result = NULL;
    if (round->has_addresses)
        ferry_mesh_set_address(round->mesh, source, *(const struct ferry_address *)round->all);
    const int status = receive(round, source, deadline_after(round, FERRY_GRACE_NS), &result);
    return status == FERRY_OK ? take_result(round, result, total_bytes(round)) : status;
}

static int accept_verdict(const struct round *round, struct ferry_message *verdict)
{
    const int source = source_of(round, round->circle.place);
    const bool is_good = verdict->header.code == FERRY_OK;
    int status = take_result(round, verdict, verdict_bytes(round, source));
    if (!is_good)
        return status;
    status = relay(round, status == FERRY_OK && source > 0 ? take_relayed(round, source) : status);
    if (status != FERRY_OK && round->type == FERRY_MESSAGE_COLLECTIVE)
        ferry_mesh_miss(round->mesh);
    return status;
}

static void set_in_doubt(struct ferry_mesh *mesh, uint64_t in_doubt)
{
    pthread_mutex_lock(&mesh->lock);
    mesh->in_doubt = in_doubt;
    pthread_mutex_unlock(&mesh->lock);
}

static int follow(const struct round *round, int own_status, const void *mine)
{
    const bool is_among_all = round->type == FERRY_MESSAGE_COLLECTIVE;
    struct ferry_message *verdict = NULL;
    int status = await_verdict(round, send_part(round, own_status, mine), &verdict);
    const bool is_good = verdict && verdict->header.code == FERRY_OK;
    if (verdict)
        status = accept_verdict(round, verdict);
    else if (is_among_all)
        set_in_doubt(round->mesh, round->circle.tag + 1);
    if (is_good || status != FERRY_ERR_PEER_GONE)
        return status;
    /* A rank that has gone stays so, and rank 0 foretells only the first allgather that misses it. */
    if (is_among_all)
        ferry_outcome_keep(&round->mesh->doom, status);
    /* If only this rank's line is lost, the others have had a good verdict. */
    return relay(round, status);
}

/* ---- From one allgather to the next ---- */

void ferry_mesh_miss(struct ferry_mesh *mesh)
{
    if (mesh->missed.status != FERRY_OK)
        return;
    mesh->missed.status = FERRY_ERR_MISMATCH;
    snprintf(
        mesh->missed.reason, sizeof(mesh->missed.reason),
        "an earlier collective call failed on rank %d after it had succeeded on others, so no more can be "
        "made; shrink the communicator to go on",
        mesh->config.self.rank);
}

bool ferry_mesh_may_have_missed(const struct ferry_mesh *mesh)
{
    return mesh->in_doubt != 0 || mesh->missed.status != FERRY_OK;
}

static int resolve_doubt(const struct round *round)
{
    struct round earlier = *round;
    struct ferry_message *verdict = NULL;
    earlier.circle.tag = round->mesh->in_doubt - 1;
    const int status = receive(&earlier, 0, deadline_after(round, FERRY_GRACE_NS), &verdict);
    if (status != FERRY_OK)
        return status;
    if (verdict->header.code == FERRY_OK)
        ferry_mesh_miss(round->mesh);
    if (verdict->header.code == FERRY_ERR_PEER_GONE)
        ferry_outcome_keep(&round->mesh->doom, ferry_fail(FERRY_ERR_PEER_GONE, "%s", verdict->data));
    ferry_message_destroy(verdict);
    set_in_doubt(round->mesh, 0);
    return ferry_outcome_raise(&round->mesh->doom);
}

/* Whether this rank can take part. If not, rank 0 does not wait for it: it is told, or knows of the exit. */
static int catch_up(const struct round *round)
{
    int status = ferry_outcome_raise(&round->mesh->doom);
    if (status == FERRY_OK && round->mesh->in_doubt != 0)
        status = resolve_doubt(round);
    if (status == FERRY_ERR_TIMEOUT)
        cancel_part(round);
    return status;
}

static void finish(const struct round *round)
{
    struct ferry_mesh *mesh = round->mesh;
    const struct ferry_header late = header_of(round, FERRY_OK, 0);
    const int senders = round->circle.place == 0 ? round->circle.size : 1;
    pthread_mutex_lock(&mesh->lock);
    mesh->finished = round->circle.tag + 1;
    for (int rank = 0; rank < senders && mesh->in_doubt != mesh->finished; rank++)
        while (ferry_inbox_find(&mesh->peers[rank], &late))
            ferry_message_destroy(ferry_inbox_take(&mesh->peers[rank], &late));
    pthread_mutex_unlock(&mesh->lock);
}

static int check_size(const struct round *round)
{
    if (round->bytes > FERRY_MAX_MESSAGE / (size_t)round->circle.size)
        return ferry_fail(FERRY_ERR_LIMIT, "%d times %zu bytes is over the limit of 1 GiB for an allgather",
                          round->circle.size, round->bytes);
    return FERRY_OK;
}

/* Returns the verdict, in which this rank's own failure is that of any rank. */
static int lead_or_follow(struct round round, const struct ferry_outcome *own, const void *mine)
{
    const int status = ferry_outcome_raise(own);
    round.bytes = status == FERRY_OK ? round.bytes : 0;
    return round.circle.place == 0 ? lead(&round, status, mine) : follow(&round, status, mine);
}

static int among_all(struct ferry_mesh *mesh, int status, const void *mine, void *all, size_t bytes,
                     bool has_addresses)
{
    const struct ferry_circle all_ranks = {NULL, mesh->config.self.size, mesh->config.self.rank,
                                           mesh->collectives++};
    const struct round round = {mesh, FERRY_MESSAGE_COLLECTIVE, all_ranks, all, bytes, has_addresses};
    struct ferry_outcome own = {FERRY_OK, ""};
    ferry_outcome_keep(&own, status == FERRY_OK ? check_size(&round) : status);
    status = catch_up(&round);
    const bool has_missed = mesh->missed.status != FERRY_OK;
    if (status == FERRY_OK)
        status = lead_or_follow(round, has_missed ? &mesh->missed : &own, mine);
    if (has_missed && status != FERRY_ERR_PEER_GONE)
        status = ferry_outcome_raise(&mesh->missed);
    ferry_outcome_keep(&own, status);
    finish(&round);
    return ferry_outcome_raise(&own);
}

int ferry_mesh_allgather(struct ferry_mesh *mesh, int status, const void *mine, void *all, size_t bytes)
{
    return among_all(mesh, status, mine, all, bytes, false);
}

void ferry_mesh_foretell(struct ferry_mesh *mesh, int peer)
{
    pthread_mutex_lock(&mesh->lock);
    const uint64_t tag = mesh->peers[peer].parts > mesh->finished ? mesh->peers[peer].parts : mesh->finished;
    pthread_mutex_unlock(&mesh->lock);
    if (mesh->config.self.rank != 0 || ferry_mesh_is_guest(mesh, peer) ||
        (mesh->foretold != 0 && mesh->foretold <= tag + 1))
        return;
    mesh->foretold = tag + 1;
    ferry_set_error("rank %d has exited, or has aborted or destroyed its communicator", peer);
    const struct ferry_header verdict = {FERRY_MESSAGE_COLLECTIVE, FERRY_ERR_PEER_GONE, tag,
                                         strlen(ferry_last_error())};
    for (int rank = 1; rank < mesh->config.self.size; rank++)
        if (rank != peer)
            ferry_mesh_post(mesh, rank, verdict, ferry_last_error(), -1);
}

int ferry_mesh_allgather_among(struct ferry_mesh *mesh, struct ferry_circle *circle, int status,
                               const void *mine, void *all, size_t bytes)
{
    const struct round round = {mesh, FERRY_MESSAGE_FOUNDING, *circle, all, bytes, false};
    struct ferry_outcome own = {FERRY_OK, ""};
    circle->tag++;
    ferry_outcome_keep(&own, status == FERRY_OK ? check_size(&round) : status);
    ferry_outcome_keep(&own, lead_or_follow(round, &own, mine));
    return ferry_outcome_raise(&own);
}

int ferry_mesh_swap_addresses(struct ferry_mesh *mesh, int status, const struct ferry_address *mine)
{
    struct ferry_address *all = calloc((size_t)mesh->config.self.size, sizeof(*all));
    status = among_all(mesh, all ? status : ferry_fail_memory("a communicator"), mine, all,
                       all ? sizeof(*all) : 0, true);
    free(all);
    return status;
}
