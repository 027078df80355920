/*
 * Finds the ranks that are left for a shrink. Each contributes to the lowest candidate that has not gone,
 * which answers with those that it has heard from. If that leader goes, the ranks turn to the next.
 */
#include "core/bootstrap/agreement.h"
#include "core/bootstrap/allgather.h"
#include "core/bootstrap/oob_private.h"

struct survivors {
    struct ferry_token nonce;            /* gives the group a tag that no message of an earlier attempt has */
    uint8_t is_present[FERRY_MAX_RANKS]; /* by candidate; only their entries are sent */
};

struct search {
    struct ferry_oob *oob;
    const int *ranks;
    int count;
    struct ferry_token digest; /* of the candidates; it is each rank's contribution */
    struct ferry_error own;
    struct survivors result;
};

static struct ferry_header header_of(const struct search *search, size_t bytes)
{
    return (struct ferry_header){FERRY_MESSAGE_SPLIT, FERRY_OK, search->oob->split, bytes};
}

static size_t result_bytes(const struct search *search)
{
    return offsetof(struct survivors, is_present) + (size_t)search->count;
}

static int gather(struct search *search, int leader)
{
    const struct ferry_header any = header_of(search, FERRY_REASON_BYTES);
    const uint64_t deadline = ferry_oob_gather_deadline(search->oob, &any);
    const int self = search->ranks[leader];
    struct ferry_token theirs = search->digest;
    struct ferry_agreement agreement = {self,    search->own,    &search->digest,
                                        &theirs, sizeof(theirs), .fail_remote = ferry_fail_remote};
    ferry_agreement_add_own(&agreement, 0);
    search->result.is_present[leader] = true;
    for (int i = leader + 1; i < search->count; i++) {
        struct ferry_header wanted = any;
        struct ferry_message *message = NULL;
        const int rank = search->ranks[i];
        const int status = ferry_oob_receive(search->oob, rank, &wanted, deadline, &message);
        if (status == FERRY_ERR_PEER_GONE)
            continue;
        search->result.is_present[i] = true;
        ferry_agreement_add(&agreement, 0, rank, status, message);
        if (!ferry_token_equal(theirs, search->digest))
            ferry_error_keep(
                &agreement.contributed,
                ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d exclude different ranks", self, rank));
    }
    return ferry_agreement_result(&agreement);
}

/* After an abort here, the others go on without this rank. A rank that goes now is missed in the start. */
static int lead(struct search *search, int leader)
{
    const struct ferry_header header = header_of(search, result_bytes(search));
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&search->own, ferry_token_random(&search->result.nonce));
    const int status = gather(search, leader);
    const uint64_t deadline = ferry_deadline(search->oob->config.timeout_ns);
    ferry_error_keep(&error, status);
    for (int i = leader + 1; i < search->count && error.status != FERRY_ERR_ABORTED; i++) {
        int sent = FERRY_OK;
        if (search->result.is_present[i] && status == FERRY_OK)
            sent = ferry_oob_send(search->oob, search->ranks[i], header, &search->result, deadline);
        else if (search->result.is_present[i])
            ferry_oob_post_status(search->oob, search->ranks[i], header, &error);
        ferry_error_keep(&error, sent == FERRY_ERR_PEER_GONE ? FERRY_OK : sent);
    }
    return ferry_error_raise(&error);
}

static int follow(struct search *search, int leader)
{
    const uint64_t deadline = ferry_deadline(ferry_time_add(search->oob->config.timeout_ns, FERRY_GRACE_NS));
    struct ferry_header wanted = header_of(search, FERRY_MAX_SPLIT);
    struct ferry_message *message = NULL;
    int status =
        ferry_agreement_send(search->oob, search->ranks[leader], header_of(search, sizeof(search->digest)),
                             &search->digest, &search->own, deadline);
    /* The leader may have sent its result before it went. */
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = ferry_oob_receive(search->oob, search->ranks[leader], &wanted, deadline, &message);
    if (status == FERRY_OK)
        status = ferry_message_unpack(message, &search->result, result_bytes(search));
    ferry_message_destroy(message);
    return status;
}

int ferry_oob_find_survivors(struct ferry_oob *oob, int status, int *ranks, int count,
                             struct ferry_group *group)
{
    const struct ferry_identity *self = &oob->config.self;
    struct search search = {oob, ranks, count,
                            .digest = ferry_token_mac(self->key, ranks, (size_t)count * sizeof(*ranks))};
    ferry_error_keep(&search.own, status);
    status = FERRY_ERR_PEER_GONE;
    for (int i = 0; i < count && status == FERRY_ERR_PEER_GONE; i++)
        status = ranks[i] == self->rank ? lead(&search, i) : follow(&search, i);
    *group = (struct ferry_group){ranks, 0, FERRY_NONE, search.result.nonce.word[0]};
    for (int i = 0; i < count; i++) {
        if (!search.result.is_present[i])
            continue;
        if (ranks[i] == self->rank)
            group->index = group->size;
        ranks[group->size++] = ranks[i];
    }
    if (status == FERRY_OK && group->index == FERRY_NONE)
        status = ferry_fail(FERRY_ERR_PEER_GONE, "the others have taken this rank for gone");
    return search.own.status != FERRY_OK ? ferry_error_raise(&search.own) : status;
}
