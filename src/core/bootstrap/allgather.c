/*
 * The mesh's one collective. Rank 0 gathers the parts and gives every rank its verdict, so it can name who is
 * missing. A long result follows down a tree, or rank 0's work would grow with the square of the ranks.
 */
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/absentees.h"
#include "core/bootstrap/mesh.h"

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

static int take_part(const struct round *round, int rank, uint64_t deadline)
{
    struct ferry_message *part = NULL;
    int status = receive(round, rank, deadline, &part);
    if (status != FERRY_OK)
        return status;
    if (part->header.code != FERRY_OK)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", part->peer, part->data);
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
        int status = take_part(round, rank, deadline);
        if (status != FERRY_ERR_TIMEOUT)
            ferry_outcome_keep(verdict, status);
        else
            ferry_absentees_add(&absentees, peer_at(round, rank));
        if (status == FERRY_ERR_PEER_GONE)
            deadline = 0;
    }
    ferry_outcome_keep(verdict, ferry_absentees_check(&absentees));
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
        ferry_outcome_keep(&verdict, ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", peer_at(round, 0),
                                                ferry_last_error()));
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

static int take_result(const struct round *round, int from, size_t bytes)
{
    struct ferry_message *result = NULL;
    const uint64_t deadline = ferry_deadline(ferry_time_add(round->mesh->config.timeout_ns, FERRY_GRACE_NS));
    int status = receive(round, from, deadline, &result);
    if (status != FERRY_OK)
        return status;
    if (result->header.code != FERRY_OK)
        status = ferry_fail(result->header.code, "%s", result->data);
    else if (result->header.bytes != bytes)
        status = ferry_fail(FERRY_ERR_DENIED, "the result from rank %d is malformed", result->peer);
    else if (bytes > 0)
        memcpy(round->all, result->data, bytes);
    ferry_message_destroy(result);
    return status;
}

/* A rank that has gone stays so, and rank 0 foretells only the first allgather that misses it. */
static int take_verdict(const struct round *round, size_t bytes)
{
    struct ferry_outcome *doom = &round->mesh->doom;
    if (round->type != FERRY_MESSAGE_COLLECTIVE)
        return take_result(round, 0, bytes);
    const int status = doom->status == FERRY_OK ? take_result(round, 0, bytes) : ferry_outcome_raise(doom);
    if (status == FERRY_ERR_PEER_GONE)
        ferry_outcome_keep(doom, status);
    return status;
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

static int follow(const struct round *round, int own_status, const void *mine)
{
    const int source = source_of(round, round->circle.place);
    int status = send_part(round, own_status, mine);
    /* Rank 0 may have left its verdict and gone. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = take_verdict(round, verdict_bytes(round, source));
    /* If only this rank's line is lost, the others have had a good verdict. */
    if (status != FERRY_OK)
        return status == FERRY_ERR_PEER_GONE ? relay(round, status) : status;
    if (source > 0 && round->has_addresses)
        ferry_mesh_set_address(round->mesh, source, *(const struct ferry_address *)round->all);
    return relay(round, source == 0 ? FERRY_OK : take_result(round, source, total_bytes(round)));
}

static int allgather(struct round round, int status, const void *mine)
{
    struct ferry_outcome own = {FERRY_OK, ""};
    if (status == FERRY_OK && round.bytes > FERRY_MAX_MESSAGE / (size_t)round.circle.size)
        status = ferry_fail(FERRY_ERR_LIMIT, "%d times %zu bytes is over the limit of 1 GiB for an allgather",
                            round.circle.size, round.bytes);
    ferry_outcome_keep(&own, status);
    round.bytes = status == FERRY_OK ? round.bytes : 0;
    status = round.circle.place == 0 ? lead(&round, status, mine) : follow(&round, status, mine);
    return own.status != FERRY_OK ? ferry_outcome_raise(&own) : status;
}

static struct round among_all(struct ferry_mesh *mesh, void *all, size_t bytes, bool has_addresses)
{
    const struct ferry_circle all_ranks = {NULL, mesh->config.self.size, mesh->config.self.rank,
                                           mesh->collectives++};
    return (struct round){mesh, FERRY_MESSAGE_COLLECTIVE, all_ranks, all, bytes, has_addresses};
}

int ferry_mesh_allgather(struct ferry_mesh *mesh, int status, const void *mine, void *all, size_t bytes)
{
    return allgather(among_all(mesh, all, bytes, false), status, mine);
}

void ferry_mesh_foretell(struct ferry_mesh *mesh, int peer)
{
    const uint64_t tag = mesh->peers[peer].parts;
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
    circle->tag++;
    return allgather(round, status, mine);
}

int ferry_mesh_swap_addresses(struct ferry_mesh *mesh, int status, const struct ferry_address *mine)
{
    struct ferry_address *all = calloc((size_t)mesh->config.self.size, sizeof(*all));
    status = allgather(among_all(mesh, all, sizeof(*all), true),
                       all ? status : ferry_fail_memory("a communicator"), mine);
    free(all);
    return status;
}
