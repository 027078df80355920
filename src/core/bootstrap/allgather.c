/*
 * The mesh's one collective. Rank 0 gathers the parts and gives every rank its verdict, so it can name who is
 * missing. A long result follows down a tree, or rank 0's work would grow with the square of the ranks.
 */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "core/bootstrap/mesh.h"

/* The others wait this much longer than rank 0, to hear from it who it was. */
#define GRACE_NS FERRY_SECOND

enum { MOST_NAMED = 16, MOST_DIRECT_BYTES = 1024 };

struct round {
    struct ferry_mesh *mesh;
    uint64_t tag;
    char *all;
    size_t bytes;       /* of each rank */
    bool has_addresses; /* the parts say where the ranks listen */
};

static size_t total_bytes(const struct round *round)
{
    return (size_t)round->mesh->config.self.size * round->bytes;
}

/* The rank that hands the result to this one. */
static int source_of(const struct round *round, int rank)
{
    return total_bytes(round) > MOST_DIRECT_BYTES ? (rank - 1) / FERRY_FAN_OUT : 0;
}

static void learn_addresses(const struct round *round)
{
    const struct ferry_address *all = round->has_addresses ? (const void *)round->all : NULL;
    for (int rank = 1; all && rank < round->mesh->config.self.size; rank++)
        ferry_mesh_set_address(round->mesh, rank, all[rank]);
}

static int receive(const struct round *round, int rank, uint64_t deadline, struct ferry_message **message)
{
    struct ferry_header wanted = {FERRY_MESSAGE_COLLECTIVE, 0, round->tag, FERRY_MAX_MESSAGE};
    return ferry_mesh_receive(round->mesh, rank, &wanted, deadline, message);
}

static int take_part(const struct round *round, int rank, uint64_t deadline)
{
    struct ferry_message *part = NULL;
    int status = receive(round, rank, deadline, &part);
    if (status != FERRY_OK)
        return status;
    if (part->header.code != FERRY_OK)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", rank, part->data);
    else if (part->header.bytes != round->bytes)
        status = ferry_fail(FERRY_ERR_ARGUMENT,
                            "rank %d brought %zu bytes to a collective call, and rank 0 brought %zu", rank,
                            (size_t)part->header.bytes, round->bytes);
    else if (round->bytes > 0)
        memcpy(round->all + (size_t)rank * round->bytes, part->data, round->bytes);
    ferry_message_destroy(part);
    return status;
}

/* A rank's failure does not end the gathering, so that every rank has a line when the verdict goes out. */
static void gather(const struct round *round, struct ferry_outcome *verdict)
{
    const struct ferry_header wanted = {FERRY_MESSAGE_COLLECTIVE, 0, round->tag, 0};
    uint64_t deadline =
        ferry_time_add(ferry_mesh_first_arrival(round->mesh, &wanted), round->mesh->config.timeout_ns);
    char names[MOST_NAMED * 8] = "";
    int absent = 0;
    for (int rank = 1; rank < round->mesh->config.self.size; rank++) {
        int status = take_part(round, rank, deadline);
        if (status != FERRY_ERR_TIMEOUT)
            ferry_outcome_keep(verdict, status);
        else if (absent++ < MOST_NAMED)
            ferry_append(names, sizeof(names), "%s%d", absent > 1 ? ", " : "", rank);
        if (status == FERRY_ERR_PEER_GONE)
            deadline = 0;
    }
    if (absent > 0)
        ferry_outcome_keep(
            verdict,
            ferry_fail(FERRY_ERR_TIMEOUT, "rank%s %s%s did not arrive before the deadline (FERRY_TIMEOUT_MS)",
                       absent > 1 ? "s" : "", names, absent > MOST_NAMED ? " and others" : ""));
}

static int lead(const struct round *round, int own_status, const void *mine)
{
    struct ferry_mesh *mesh = round->mesh;
    const int size = mesh->config.self.size;
    struct ferry_outcome verdict = {FERRY_OK, ""};
    if (own_status != FERRY_OK)
        ferry_outcome_keep(&verdict, ferry_fail(FERRY_ERR_REMOTE, "rank 0 failed: %s", ferry_last_error()));
    else if (round->bytes > 0)
        memmove(round->all, mine, round->bytes);
    gather(round, &verdict);

    const uint64_t deadline = ferry_deadline(mesh->config.timeout_ns);
    /* A rank that goes away now has done its part, and will be missed in the next call. */
    for (int rank = 1; rank < size; rank++) {
        struct ferry_header header = {FERRY_MESSAGE_COLLECTIVE, verdict.status, round->tag,
                                      source_of(round, rank) == 0 ? total_bytes(round) : 0};
        if (verdict.status != FERRY_OK) {
            header.bytes = strlen(verdict.reason);
            ferry_mesh_post(mesh, rank, header, verdict.reason, -1);
        } else if (ferry_mesh_send(mesh, rank, header, round->all, deadline) == FERRY_ERR_MEMORY) {
            return FERRY_ERR_MEMORY;
        }
    }
    return ferry_outcome_raise(&verdict);
}

static int take_result(const struct round *round, int from, size_t bytes)
{
    struct ferry_message *result = NULL;
    const uint64_t deadline = ferry_deadline(ferry_time_add(round->mesh->config.timeout_ns, GRACE_NS));
    int status = receive(round, from, deadline, &result);
    if (status != FERRY_OK)
        return status;
    if (result->header.code != FERRY_OK)
        status = ferry_fail(result->header.code, "%s", result->data);
    else if (result->header.bytes != bytes)
        status = ferry_fail(FERRY_ERR_DENIED, "the result from rank %d is malformed", from);
    else if (bytes > 0)
        memcpy(round->all, result->data, bytes);
    ferry_message_destroy(result);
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
    const struct ferry_header header = {FERRY_MESSAGE_COLLECTIVE, status, round->tag,
                                        status == FERRY_OK ? total_bytes(round) : strlen(outcome.reason)};
    const uint64_t deadline = ferry_deadline(mesh->config.timeout_ns);
    const struct ferry_identity *self = &mesh->config.self;
    for (int rank = self->rank * FERRY_FAN_OUT + 1; rank < self->size && source_of(round, rank) == self->rank;
         rank++) {
        if (status != FERRY_OK && round->has_addresses)
            break;
        const int sent =
            ferry_mesh_send(mesh, rank, header, status == FERRY_OK ? round->all : outcome.reason, deadline);
        ferry_outcome_keep(&outcome, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    return ferry_outcome_raise(&outcome);
}

static int follow(const struct round *round, int own_status, const void *mine)
{
    struct ferry_mesh *mesh = round->mesh;
    const uint64_t timeout_ns = mesh->config.timeout_ns;
    const void *data = own_status == FERRY_OK ? mine : ferry_last_error();
    struct ferry_header header = {FERRY_MESSAGE_COLLECTIVE, own_status, round->tag,
                                  own_status == FERRY_OK ? round->bytes : strlen(ferry_last_error())};
    const int source = source_of(round, mesh->config.self.rank);
    int status = ferry_mesh_send(mesh, 0, header, data, ferry_deadline(timeout_ns));
    /* Rank 0 may have left its verdict and gone. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = take_result(round, 0, source == 0 ? total_bytes(round) : 0);
    if (status != FERRY_OK)
        return status;
    return relay(round, source == 0 ? FERRY_OK : take_result(round, source, total_bytes(round)));
}

static int allgather(struct ferry_mesh *mesh, int status, const void *mine, void *all, size_t bytes,
                     bool has_addresses)
{
    struct ferry_outcome own = {FERRY_OK, ""};
    if (status == FERRY_OK && bytes > FERRY_MAX_MESSAGE / (size_t)mesh->config.self.size)
        status = ferry_fail(FERRY_ERR_LIMIT, "%d times %zu bytes is over the limit of 1 GiB for an allgather",
                            mesh->config.self.size, bytes);
    ferry_outcome_keep(&own, status);
    const struct round round = {mesh, mesh->collectives++, all, status == FERRY_OK ? bytes : 0,
                                has_addresses};
    status = mesh->config.self.rank == 0 ? lead(&round, status, mine) : follow(&round, status, mine);
    return own.status != FERRY_OK ? ferry_outcome_raise(&own) : status;
}

int ferry_mesh_allgather(struct ferry_mesh *mesh, int status, const void *mine, void *all, size_t bytes)
{
    return allgather(mesh, status, mine, all, bytes, false);
}

int ferry_mesh_swap_addresses(struct ferry_mesh *mesh, int status, const struct ferry_address *mine)
{
    struct ferry_address *all = calloc((size_t)mesh->config.self.size, sizeof(*all));
    status = allgather(mesh, all ? status : ferry_fail_memory("a communicator"), mine, all,
                       all ? sizeof(*all) : 0, true);
    free(all);
    return status;
}
