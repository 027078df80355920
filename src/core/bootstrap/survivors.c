/*
 * Finding out who is left. Each rank reports to the lowest candidate that has not gone, which hears from or
 * loses every later one, and answers with the list. If it goes meanwhile, the ranks turn to the next.
 */
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/missing_ranks.h"
#include "core/bootstrap/oob.h"

struct call {
    struct ferry_oob *oob;
    int *ranks, count;
    struct ferry_token digest; /* of the candidates */
    struct ferry_error own;
};

struct roll {
    uint64_t tag; /* fresh, so that what is left over from an earlier attempt matches nothing */
    int32_t ranks[];
};

static struct ferry_header header_of(const struct call *call, int status, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_SPLIT, status, call->oob->split, bytes};
}

static size_t roll_bytes(int count)
{
    return sizeof(struct roll) + (size_t)count * sizeof(int32_t);
}

static int hear(const struct call *call, int rank, uint64_t deadline)
{
    struct ferry_header wanted = header_of(call, FERRY_OK, FERRY_REASON_BYTES);
    struct ferry_message *report = NULL;
    int status = ferry_oob_receive(call->oob, rank, &wanted, deadline, &report);
    if (status != FERRY_OK)
        return status;
    if (report->header.code != FERRY_OK)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", rank, report->data);
    else if (wanted.bytes != sizeof(call->digest) || memcmp(report->data, &call->digest, wanted.bytes) != 0)
        status = ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d exclude different ranks",
                            call->oob->config.self.rank, rank);
    ferry_message_destroy(report);
    return status;
}

/* Strikes out those that have gone. */
static void hear_all(struct call *call, int first, struct ferry_error *verdict)
{
    const struct ferry_header wanted = header_of(call, FERRY_OK, 0);
    const uint64_t deadline =
        ferry_time_add(ferry_oob_first_arrival(call->oob, &wanted), call->oob->config.timeout_ns);
    struct ferry_absentees absentees = {0, ""};
    int kept = 1;
    call->ranks[0] = call->ranks[first];
    for (int next = first + 1; next < call->count; next++) {
        const int status = hear(call, call->ranks[next], deadline);
        if (status == FERRY_ERR_PEER_GONE)
            continue;
        call->ranks[kept++] = call->ranks[next];
        if (status == FERRY_ERR_TIMEOUT)
            ferry_absentees_add(&absentees, call->ranks[next]);
        else
            ferry_error_keep(verdict, status);
    }
    call->count = kept;
    ferry_error_keep(verdict, ferry_absentees_check(&absentees));
}

/* After an abort here, the others go on without this rank. One that has just gone is missed later. */
static void tell_all(const struct call *call, const struct roll *roll, struct ferry_error *verdict)
{
    const uint64_t deadline = ferry_deadline(call->oob->config.timeout_ns);
    const bool is_good = verdict->status == FERRY_OK;
    const struct ferry_header header =
        header_of(call, verdict->status, is_good ? roll_bytes(call->count) : strlen(verdict->reason));
    for (int next = 1; next < call->count && verdict->status != FERRY_ERR_ABORTED; next++) {
        int status = FERRY_OK;
        if (is_good)
            status = ferry_oob_send(call->oob, call->ranks[next], header, roll, deadline);
        else
            ferry_oob_post(call->oob, call->ranks[next], header, verdict->reason, -1);
        ferry_error_keep(verdict, status == FERRY_ERR_PEER_GONE ? FERRY_OK : status);
    }
}

static int lead(struct call *call, int first, uint64_t *tag)
{
    struct ferry_error verdict = {FERRY_OK, ""};
    struct ferry_token fresh = {{0, 0}};
    struct roll *roll = malloc(roll_bytes(call->count));
    ferry_error_keep(&call->own, roll ? ferry_token_random(&fresh) : ferry_fail_memory("a communicator"));
    if (call->own.status != FERRY_OK)
        ferry_error_keep(&verdict, ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", call->ranks[first],
                                              call->own.reason));
    hear_all(call, first, &verdict);
    if (roll) {
        roll->tag = *tag = fresh.word[0];
        memcpy(roll->ranks, call->ranks, (size_t)call->count * sizeof(int32_t));
    }
    tell_all(call, roll, &verdict);
    free(roll);
    return ferry_error_raise(&verdict);
}

static int read_roll(struct call *call, const struct ferry_message *answer, uint64_t *tag)
{
    const struct roll *roll = (const struct roll *)answer->data;
    if (answer->header.code != FERRY_OK)
        return ferry_fail(answer->header.code, "%s", answer->data);
    int kept = 0;
    for (int next = 0; next < call->count && roll_bytes(kept) < answer->header.bytes; next++)
        if (roll_bytes(kept + 1) <= answer->header.bytes && call->ranks[next] == roll->ranks[kept])
            call->ranks[kept++] = call->ranks[next];
    if (roll_bytes(kept) != answer->header.bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the list of survivors from rank %d is malformed", answer->peer);
    call->count = kept;
    *tag = roll->tag;
    return FERRY_OK;
}

static int follow(struct call *call, int leader, uint64_t *tag)
{
    const bool is_good = call->own.status == FERRY_OK;
    const struct ferry_header report =
        header_of(call, call->own.status, is_good ? sizeof(call->digest) : strlen(call->own.reason));
    const uint64_t deadline = ferry_deadline(ferry_time_add(call->oob->config.timeout_ns, FERRY_GRACE_NS));
    struct ferry_header wanted = header_of(call, FERRY_OK, roll_bytes(call->count) + FERRY_REASON_BYTES);
    struct ferry_message *answer = NULL;
    int status = ferry_oob_send(call->oob, leader, report,
                                is_good ? (const void *)&call->digest : call->own.reason, deadline);
    /* It may have left its verdict and gone. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = ferry_oob_receive(call->oob, leader, &wanted, deadline, &answer);
    if (status == FERRY_OK)
        status = read_roll(call, answer, tag);
    ferry_message_destroy(answer);
    return status;
}

int ferry_oob_call_roll(struct ferry_oob *oob, int status, int *ranks, int count, struct ferry_group *group)
{
    const int rank = oob->config.self.rank;
    struct call call = {oob,
                        ranks,
                        count,
                        ferry_token_mac(oob->config.self.key, ranks, (size_t)count * sizeof(*ranks)),
                        {FERRY_OK, ""}};
    ferry_error_keep(&call.own, status);
    *group = (struct ferry_group){.ranks = ranks};
    status = FERRY_ERR_PEER_GONE;
    for (int first = 0; first < count && status == FERRY_ERR_PEER_GONE; first++)
        status =
            ranks[first] == rank ? lead(&call, first, &group->tag) : follow(&call, ranks[first], &group->tag);
    group->size = call.count;
    while (group->place < group->size && ranks[group->place] != rank)
        group->place++;
    if (status == FERRY_OK && group->place == group->size)
        status = ferry_fail(FERRY_ERR_PEER_GONE, "the others have taken this rank for gone");
    return call.own.status != FERRY_OK ? ferry_error_raise(&call.own) : status;
}
