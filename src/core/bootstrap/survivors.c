/*
 * Finds the ranks that are left for a shrink. Each contributes to the lowest candidate that has not gone,
 * which answers with the list of those it has heard from. If that leader goes, the ranks turn to the next.
 */
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/agreement.h"
#include "core/bootstrap/allgather.h"
#include "core/bootstrap/oob_private.h"

struct search {
    struct ferry_oob *oob;
    int *ranks, count;
    struct ferry_token digest; /* of the candidates; it is each rank's contribution */
    struct ferry_error own;
};

struct list {
    uint64_t tag; /* random, so that no message left from an earlier attempt matches the group's */
    int32_t ranks[];
};

static struct ferry_header header_of(const struct search *search, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_SPLIT, FERRY_OK, search->oob->split, bytes};
}

static size_t list_bytes(int count)
{
    return sizeof(struct list) + (size_t)count * sizeof(int32_t);
}

/* Removes the candidates that have gone. */
static int gather(struct search *search, int first)
{
    const struct ferry_header any = header_of(search, FERRY_REASON_BYTES);
    struct ferry_token theirs = search->digest;
    struct ferry_agreement agreement = {search->ranks[first],
                                        search->own,
                                        &search->digest,
                                        &theirs,
                                        sizeof(theirs),
                                        ferry_oob_gather_deadline(search->oob, &any),
                                        .fail_remote = ferry_fail_remote};
    int kept = 1;
    ferry_agreement_add_own(&agreement, 0);
    search->ranks[0] = agreement.rank;
    for (int next = first + 1; next < search->count; next++) {
        const int rank = search->ranks[next];
        struct ferry_header wanted = any;
        struct ferry_message *message = NULL;
        const int status = ferry_oob_receive(search->oob, rank, &wanted, agreement.deadline, &message);
        if (status == FERRY_ERR_PEER_GONE)
            continue;
        search->ranks[kept++] = rank;
        ferry_agreement_add(&agreement, 0, rank, status, message);
        if (!ferry_token_equal(theirs, search->digest))
            ferry_error_keep(&agreement.contributed,
                             ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d exclude different ranks",
                                        agreement.rank, rank));
    }
    search->count = kept;
    return ferry_agreement_result(&agreement);
}

/* After an abort here, the others go on without this rank. A rank that goes now is missed in the start. */
static int lead(struct search *search, int first, uint64_t *tag)
{
    struct ferry_token fresh = {{0, 0}};
    struct ferry_error result = {FERRY_OK, ""};
    struct list *list = malloc(list_bytes(search->count));
    ferry_error_keep(&search->own, list ? ferry_token_random(&fresh) : ferry_fail_memory("a communicator"));
    const int status = gather(search, first);
    ferry_error_keep(&result, status);
    if (list) {
        list->tag = *tag = fresh.word[0];
        memcpy(list->ranks, search->ranks, (size_t)search->count * sizeof(int32_t));
    }
    const struct ferry_header header = header_of(search, list_bytes(search->count));
    const uint64_t deadline = ferry_deadline(search->oob->config.timeout_ns);
    for (int next = 1; next < search->count && result.status != FERRY_ERR_ABORTED; next++) {
        int sent = FERRY_OK;
        if (status == FERRY_OK)
            sent = ferry_oob_send(search->oob, search->ranks[next], header, list, deadline);
        else
            ferry_oob_post_status(search->oob, search->ranks[next], header.type, header.tag, &result);
        ferry_error_keep(&result, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    free(list);
    return ferry_error_raise(&result);
}

/* The list must be a subsequence of the candidates. */
static int read_list(struct search *search, const struct ferry_message *result, uint64_t *tag)
{
    const struct list *list = (const struct list *)result->data;
    if (result->header.code != FERRY_OK)
        return ferry_message_unpack(result, NULL, 0);
    int kept = 0;
    for (int next = 0; next < search->count && list_bytes(kept + 1) <= result->header.bytes; next++)
        if (search->ranks[next] == list->ranks[kept])
            search->ranks[kept++] = search->ranks[next];
    if (list_bytes(kept) != result->header.bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the list of survivors from rank %d is malformed", result->peer);
    search->count = kept;
    *tag = list->tag;
    return FERRY_OK;
}

static int follow(struct search *search, int leader, uint64_t *tag)
{
    const uint64_t deadline = ferry_deadline(ferry_time_add(search->oob->config.timeout_ns, FERRY_GRACE_NS));
    struct ferry_header wanted = header_of(search, list_bytes(search->count) + FERRY_REASON_BYTES);
    struct ferry_message *result = NULL;
    int status = ferry_agreement_send(search->oob, leader, header_of(search, sizeof(search->digest)),
                                      &search->digest, &search->own, deadline);
    /* The leader may have sent its result before it went. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = ferry_oob_receive(search->oob, leader, &wanted, deadline, &result);
    if (status == FERRY_OK)
        status = read_list(search, result, tag);
    ferry_message_destroy(result);
    return status;
}

int ferry_oob_find_survivors(struct ferry_oob *oob, int status, int *ranks, int count,
                             struct ferry_group *group)
{
    const int rank = oob->config.self.rank;
    struct search search = {oob, ranks, count,
                            .digest =
                                ferry_token_mac(oob->config.self.key, ranks, (size_t)count * sizeof(*ranks))};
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
