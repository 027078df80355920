/*
 * Finding out who is left. Each rank reports to the lowest candidate that has not gone, which hears from or
 * loses every later one, and answers with the list. If it goes meanwhile, the ranks turn to the next.
 */
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/allgather.h"
#include "core/bootstrap/missing_ranks.h"
#include "core/bootstrap/oob_private.h"

struct search {
    struct ferry_oob *oob;
    int *ranks, count;
    struct ferry_token digest; /* of the candidates */
    struct ferry_error own;
};

struct list {
    uint64_t tag; /* fresh, so that what is left over from an earlier attempt matches nothing */
    int32_t ranks[];
};

static struct ferry_header header_of(const struct search *search, int status, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_SPLIT, status, search->oob->split, bytes};
}

static size_t list_bytes(int count)
{
    return sizeof(struct list) + (size_t)count * sizeof(int32_t);
}

static int receive_report(const struct search *search, int rank, uint64_t deadline)
{
    struct ferry_header wanted = header_of(search, FERRY_OK, FERRY_REASON_BYTES);
    struct ferry_message *report = NULL;
    int status = ferry_oob_receive(search->oob, rank, &wanted, deadline, &report);
    if (status != FERRY_OK)
        return status;
    if (report->header.code != FERRY_OK)
        status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", rank, report->data);
    else if (wanted.bytes != sizeof(search->digest) ||
             memcmp(report->data, &search->digest, wanted.bytes) != 0)
        status = ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d exclude different ranks",
                            search->oob->config.self.rank, rank);
    ferry_message_destroy(report);
    return status;
}

/* Strikes out those that have gone. */
static void gather(struct search *search, int first, struct ferry_error *result)
{
    const struct ferry_header wanted = header_of(search, FERRY_OK, 0);
    const uint64_t deadline = ferry_oob_gather_deadline(search->oob, &wanted);
    struct ferry_missing_ranks missing = {0, ""};
    int kept = 1;
    search->ranks[0] = search->ranks[first];
    for (int next = first + 1; next < search->count; next++) {
        const int status = receive_report(search, search->ranks[next], deadline);
        if (status == FERRY_ERR_PEER_GONE)
            continue;
        search->ranks[kept++] = search->ranks[next];
        if (status == FERRY_ERR_TIMEOUT)
            ferry_missing_ranks_add(&missing, search->ranks[next]);
        else
            ferry_error_keep(result, status);
    }
    search->count = kept;
    ferry_error_keep(result, ferry_missing_ranks_check(&missing));
}

/* After an abort here, the others go on without this rank. One that has just gone is missed later. */
static void broadcast(const struct search *search, const struct list *list, struct ferry_error *result)
{
    const uint64_t deadline = ferry_deadline(search->oob->config.timeout_ns);
    const bool is_good = result->status == FERRY_OK;
    const struct ferry_header header =
        header_of(search, result->status, is_good ? list_bytes(search->count) : strlen(result->reason));
    for (int next = 1; next < search->count && result->status != FERRY_ERR_ABORTED; next++) {
        int status = FERRY_OK;
        if (is_good)
            status = ferry_oob_send(search->oob, search->ranks[next], header, list, deadline);
        else
            ferry_oob_post(search->oob, search->ranks[next], header, result->reason, -1);
        ferry_error_keep(result, status == FERRY_ERR_PEER_GONE ? FERRY_OK : status);
    }
}

static int lead(struct search *search, int first, uint64_t *tag)
{
    struct ferry_error result = {FERRY_OK, ""};
    struct ferry_token fresh = {{0, 0}};
    struct list *list = malloc(list_bytes(search->count));
    ferry_error_keep(&search->own, list ? ferry_token_random(&fresh) : ferry_fail_memory("a communicator"));
    if (search->own.status != FERRY_OK)
        ferry_error_keep(&result, ferry_fail(FERRY_ERR_REMOTE, "rank %d failed: %s", search->ranks[first],
                                             search->own.reason));
    gather(search, first, &result);
    if (list) {
        list->tag = *tag = fresh.word[0];
        memcpy(list->ranks, search->ranks, (size_t)search->count * sizeof(int32_t));
    }
    broadcast(search, list, &result);
    free(list);
    return ferry_error_raise(&result);
}

static int read_list(struct search *search, const struct ferry_message *answer, uint64_t *tag)
{
    const struct list *list = (const struct list *)answer->data;
    if (answer->header.code != FERRY_OK)
        return ferry_fail(answer->header.code, "%s", answer->data);
    int kept = 0;
    for (int next = 0; next < search->count && list_bytes(kept) < answer->header.bytes; next++)
        if (list_bytes(kept + 1) <= answer->header.bytes && search->ranks[next] == list->ranks[kept])
            search->ranks[kept++] = search->ranks[next];
    if (list_bytes(kept) != answer->header.bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the list of survivors from rank %d is malformed", answer->peer);
    search->count = kept;
    *tag = list->tag;
    return FERRY_OK;
}

static int follow(struct search *search, int leader, uint64_t *tag)
{
    const bool is_good = search->own.status == FERRY_OK;
    const struct ferry_header report =
        header_of(search, search->own.status, is_good ? sizeof(search->digest) : strlen(search->own.reason));
    const uint64_t deadline = ferry_deadline(ferry_time_add(search->oob->config.timeout_ns, FERRY_GRACE_NS));
    struct ferry_header wanted = header_of(search, FERRY_OK, list_bytes(search->count) + FERRY_REASON_BYTES);
    struct ferry_message *answer = NULL;
    int status = ferry_oob_send(search->oob, leader, report,
                                is_good ? (const void *)&search->digest : search->own.reason, deadline);
    /* It may have left its verdict and gone. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = ferry_oob_receive(search->oob, leader, &wanted, deadline, &answer);
    if (status == FERRY_OK)
        status = read_list(search, answer, tag);
    ferry_message_destroy(answer);
    return status;
}

int ferry_oob_find_survivors(struct ferry_oob *oob, int status, int *ranks, int count,
                             struct ferry_group *group)
{
    const int rank = oob->config.self.rank;
    struct search search = {oob,
                            ranks,
                            count,
                            ferry_token_mac(oob->config.self.key, ranks, (size_t)count * sizeof(*ranks)),
                            {FERRY_OK, ""}};
    ferry_error_keep(&search.own, status);
    *group = (struct ferry_group){.ranks = ranks};
    status = FERRY_ERR_PEER_GONE;
    for (int first = 0; first < count && status == FERRY_ERR_PEER_GONE; first++)
        status = ranks[first] == rank ? lead(&search, first, &group->tag)
                                      : follow(&search, ranks[first], &group->tag);
    group->size = search.count;
    while (group->index < group->size && ranks[group->index] != rank)
        group->index++;
    if (status == FERRY_OK && group->index == group->size)
        status = ferry_fail(FERRY_ERR_PEER_GONE, "the others have taken this rank for gone");
    return search.own.status != FERRY_OK ? ferry_error_raise(&search.own) : status;
}
