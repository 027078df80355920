/*
 * Ops as active messages, for TCP. UCX's own emulation of them aborts the target when its acknowledgement
 * cannot be sent to a peer that has died, and spends two system calls on each small put. Letters are answered
 * once they have been carried out, several puts by one reply. Small puts and adds travel together, as a
 * parcel.
 *
 * Like a parcel, a letter touches only the memory whose key it bears, and a reply only what the letters with
 * its key have asked for.
 */
#ifndef FERRY_TRANSPORT_NET_UCX_AM_H
#define FERRY_TRANSPORT_NET_UCX_AM_H

#include "transport/net/am_batch.h"
#include "transport/net/ucx/library.h"

/* A letter fits in one of TCP's segments with this much to spare, so UCX need not put it together. */
enum { FERRY_UCX_ENVELOPE_BYTES = 1 << 10, FERRY_UCX_PARCEL_BYTES = 32 << 10 };

enum { FERRY_UCX_MESSAGE_ID = 1, FERRY_UCX_OUTBOX_LETTERS = 129 };

enum ferry_ucx_letter_kind {
    FERRY_UCX_PUT,
    FERRY_UCX_GET,
    FERRY_UCX_PARCEL,
    FERRY_UCX_RECEIPT, /* answers puts and parcels */
    FERRY_UCX_DATA,    /* answers a get */
    FERRY_UCX_REFUSAL,
};

struct ferry_ucx_letter {
    uint16_t kind;
    uint16_t index;            /* in the poster's outbox */
    uint32_t bytes;            /* in a receipt, how many letters it answers */
    uint64_t remote;           /* as the poster sees it */
    struct ferry_token key;    /* of the grant; a parcel has its keys inside */
    struct ferry_token outbox; /* its key */
};

/* The letters of a batch. They are UCX's until their requests end. */
struct ferry_ucx_outbox {
    struct ferry_addressee addressee;
    unsigned count, awaited;
    bool is_refused;
    struct ferry_ucx_sent {
        struct ferry_ucx_letter letter;
        char *lands_at; /* NULL unless it is a get that has had no answer */
    } sent[FERRY_UCX_OUTBOX_LETTERS];
};

/* The receipt for the latest puts, which waits in case more of their batch follow. */
struct ferry_ucx_debt {
    ucp_ep_h endpoint;
    struct ferry_token outbox;
    uint32_t letters;
    unsigned age; /* in rounds of progress */
};

/* A worker's, and only its thread uses it. It starts as zeros. */
struct ferry_ucx_post_office {
    struct ferry_ucx_debt debt;
    uint64_t refused; /* letters */
    struct ferry_directory directory;
};

/* From now on the worker's progress deals with the mail. */
ucs_status_t ferry_ucx_mail_expect(ucp_worker_h worker, struct ferry_ucx_post_office *office);

/* After each round of that, and as if it was idle before an endpoint is closed. */
void ferry_ucx_mail_settle(struct ferry_ucx_debt *debt, bool is_idle);

/* Empties and lists it. */
void ferry_ucx_outbox_open(struct ferry_ucx_post_office *office, struct ferry_ucx_outbox *outbox,
                           struct ferry_token key);

/* `local` is the poster's side. No reply comes once the endpoint is closed. */
ucs_status_ptr_t ferry_ucx_mail_send(struct ferry_ucx_outbox *outbox, struct ferry_ucx_letter letter,
                                     char *local, ucp_ep_h endpoint);

#endif
