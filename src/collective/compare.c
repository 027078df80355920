/* FERRY_CHECK_CALLS: comparing the ranks' calls. Each coll has its own tag, so several can do it at once. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "collective/coll.h"

struct call_record {
    struct ferry_signature signature;
    struct ferry_error refusal;
};

static int differ_in_name(const char *what, int peer, const char *theirs, int rank, const char *ours)
{
    return ferry_fail(FERRY_ERR_MISMATCH, "rank %d differs in the %s: it has %s, where rank %d has %s", peer,
                      what, theirs ? theirs : "another", rank, ours);
}

static int differ_in_number(const char *what, int peer, uint64_t theirs, int rank, uint64_t ours)
{
    return ferry_fail(FERRY_ERR_MISMATCH,
                      "rank %d differs in the %s: it has %" PRIu64 ", where rank %d has %" PRIu64, peer, what,
                      theirs, rank, ours);
}

int ferry_calls_differ(int peer, struct ferry_signature theirs, int rank, struct ferry_signature ours)
{
    struct ferry_call_form a, b;
    memcpy(&a, &theirs.form, sizeof(a));
    memcpy(&b, &ours.form, sizeof(b));
    if (a.kind != b.kind)
        return differ_in_name("collective", peer, ferry_collective_name(a.kind), rank,
                              ferry_collective_name(b.kind));
    if (theirs.count != ours.count)
        return differ_in_number("count", peer, theirs.count, rank, ours.count);
    if (a.type != b.type)
        return differ_in_name("type", peer, ferry_datatype_name(a.type), rank, ferry_datatype_name(b.type));
    if (a.reduction != b.reduction)
        return differ_in_name("reduction", peer, ferry_reduction_name(a.reduction), rank,
                              ferry_reduction_name(b.reduction));
    if (a.root != b.root)
        return differ_in_number("root", peer, a.root, rank, b.root);
    if (a.algorithm != b.algorithm)
        return differ_in_name("algorithm", peer, ferry_algorithm_name(a.algorithm), rank,
                              ferry_algorithm_name(b.algorithm));
    if (a.reproducible != b.reproducible)
        return differ_in_number("reproducible mode", peer, a.reproducible, rank, b.reproducible);
    return differ_in_number("blocks", peer, a.blocks, rank, b.blocks);
}

static bool are_equal(const struct call_record *one, const struct call_record *other)
{
    return one->signature.count == other->signature.count && one->signature.form == other->signature.form;
}

/* Blames a rank whose call differs from the majority's, if there is a majority. */
static int find_mismatch(const struct call_record *all, int size)
{
    int usual = 0;
    for (int rank = 0, lead = 0; rank < size; rank++) {
        const struct ferry_error *refusal = &all[rank].refusal;
        if (refusal->status != FERRY_OK)
            return ferry_fail(refusal->status == FERRY_ERR_MISMATCH ? FERRY_ERR_MISMATCH : FERRY_ERR_REMOTE,
                              "rank %d failed: %s", rank, refusal->reason);
        usual = lead == 0 ? rank : usual;
        lead += are_equal(&all[rank], &all[usual]) ? 1 : -1;
    }
    for (int rank = 0; rank < size; rank++)
        if (!are_equal(&all[rank], &all[usual]))
            return ferry_calls_differ(rank, all[rank].signature, usual, all[usual].signature);
    return FERRY_OK;
}

static void compare_at_root(const ferry_coll *coll, const struct call_record *own, struct ferry_error *result)
{
    const uint32_t tag = coll->first_tag + FERRY_TAG_CONTROL;
    const int size = (int)coll->dev.size;
    struct call_record *all = calloc((size_t)size, sizeof(*all));
    struct call_record discarded; /* without memory, each message is still received */
    int status = FERRY_OK;
    for (int rank = 1; rank < size && status == FERRY_OK; rank++)
        status = ferry_recv(coll->comm, rank, tag, all ? &all[rank] : &discarded, sizeof(discarded), NULL);
    if (all)
        all[0] = *own;
    if (status == FERRY_OK)
        status = all ? find_mismatch(all, size) : ferry_fail_memory("comparing a call");
    ferry_error_keep(result, status);
    free(all);
    for (int rank = 1; rank < size; rank++)
        ferry_send(coll->comm, rank, tag, result, sizeof(*result));
}

int ferry_coll_compare(ferry_coll *coll, int status, struct ferry_signature signature)
{
    const uint32_t tag = coll->first_tag + FERRY_TAG_CONTROL;
    struct call_record own;
    struct ferry_error result = {FERRY_OK, ""};
    memset(&own, 0, sizeof(own));
    own.signature = signature;
    ferry_error_keep(&own.refusal, status);
    if (coll->dev.rank == 0) {
        compare_at_root(coll, &own, &result);
    } else {
        status = ferry_send(coll->comm, 0, tag, &own, sizeof(own));
        if (status == FERRY_OK)
            status = ferry_recv(coll->comm, 0, tag, &result, sizeof(result), NULL);
        ferry_error_keep(&result, status);
    }
    /* After these errors the ranks' messages are out of step, so the coll fails. */
    status = ferry_error_raise(&result);
    if (status == FERRY_ERR_TIMEOUT || status == FERRY_ERR_PEER_GONE)
        ferry_coll_launched(coll, status);
    return own.refusal.status != FERRY_OK ? ferry_error_raise(&own.refusal) : status;
}
