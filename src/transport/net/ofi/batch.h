/*
 * Ops that leave together: one parcel for the small ones, and RMA for the rest. A batch is over once the
 * parcel has its receipt, and each transfer is known to be delivered. All of it is for the iface's worker.
 */
#ifndef FERRY_TRANSPORT_NET_OFI_BATCH_H
#define FERRY_TRANSPORT_NET_OFI_BATCH_H

#include "transport/net/ofi/keys.h"
#include "transport/net/submit_queue.h"

enum { FERRY_OFI_TRANSFERS = 32, FERRY_OFI_MOST_GATHERED = 4 };

/* Where a lane's batches go. */
struct ferry_ofi_route {
    struct ferry_ofi_iface *iface;
    struct ferry_ofi_peer *peer;
    struct ferry_token passive_ep; /* its mailbox's key */
    bool wakes_target;             /* which sees no RMA while it sleeps, so every batch has a parcel */
    struct ferry_ofi_mr mr;        /* of the batches' scratch */
    struct ferry_error failure;
    unsigned requests; /* that the provider has */
};

/* What the provider reads or writes of a batch. */
struct ferry_ofi_scratch {
    struct ferry_ofi_message message;
    uint64_t words[FERRY_OFI_TRANSFERS + 1]
                  [FERRY_OFI_MOST_GATHERED]; /* stand in for values; the last is the probe's */
};

struct ferry_ofi_batch {
    struct ferry_ofi_route *route;
    struct ferry_ofi_scratch *scratch;
    uint64_t serial;
    uint64_t jobs; /* that have landed with it, since the start */

    struct ferry_parcel parcel;
    char *word_lands_at;            /* that the parcel asks for, or NULL */
    bool awaits_receipt, must_send; /* the parcel */
    uint64_t sent_ns, patience_ns;

    struct fi_rma_iov probe; /* the last byte that it wrote to a GPU; empty if there is none */
    unsigned count, requests;
    struct ferry_ofi_transfer {
        struct ferry_ofi_request request;
        struct ferry_ofi_batch *batch;
    } transfers[FERRY_OFI_TRANSFERS], mailing; /* the last is for the parcel, and then for the probe */
};

/* Takes what fits of the submit queue's jobs, and sends it. Returns false if the provider had room for none.
 */
bool ferry_ofi_batch_send(struct ferry_ofi_batch *batch, struct ferry_submit_queue *submit_queue,
                          uint64_t published);

/* Sends what is left to. Returns whether the batch is over. */
bool ferry_ofi_batch_tend(struct ferry_ofi_batch *batch);

/* A receipt or a refusal. */
void ferry_ofi_batch_take_answer(struct ferry_ofi_batch *batch, const struct ferry_ofi_letter *answer);

#endif
