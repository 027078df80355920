/*
 * The messages between a lane and its passive endpoint. Words travel in parcels, not by RMA: a provider in
 * software may tear them, and the target's thread can add without remote atomics. Nothing depends on the
 * order in which messages arrive.
 *
 * All of it is for the iface's worker.
 */
#ifndef FERRY_TRANSPORT_NET_OFI_AM_H
#define FERRY_TRANSPORT_NET_OFI_AM_H

#include "transport/net/am_batch.h"
#include "transport/net/ofi/endpoint.h"

/* The most that ofi_rxm sends without a rendezvous. */
enum { FERRY_OFI_MESSAGE_BYTES = 16 << 10 };

/* A lane has that many batches in flight. The batch with a serial has the slot serial % that. */
enum { FERRY_OFI_SLOTS = 8 };

enum ferry_ofi_letter_kind {
    FERRY_OFI_PARCEL,    /* a whole message */
    FERRY_OFI_RECEIPT,   /* its items have been carried out */
    FERRY_OFI_REFUSAL,   /* one of them was not allowed */
    FERRY_OFI_DISMISSAL, /* to a lane: send no more */
    FERRY_OFI_FAREWELL,  /* from a lane: it has nothing in flight, for good */
};

#define FERRY_OFI_SERIALS (((uint64_t)1 << 56) - 1)

struct ferry_ofi_letter {
    struct ferry_token to; /* a mailbox's random key, which came over the control socket */
    uint64_t serial : 56;  /* of the batch, from 1 */
    uint64_t kind : 8;
    uint64_t word; /* in a parcel, the address of one that it asks for, or 0; in the receipt, its value */
};

/* It ends with the last item. */
struct ferry_ofi_message {
    struct ferry_ofi_letter letter;
    struct ferry_token words_key;
    char items[FERRY_OFI_MESSAGE_BYTES - sizeof(struct ferry_ofi_letter) - sizeof(struct ferry_token)];
};

enum { FERRY_OFI_MAILBOX = FERRY_GRANT + 1 };

struct ferry_ofi_mailbox {
    struct ferry_addressee addressee;
    /* `bytes` are at least a letter's. Returns whether the message was sound. */
    bool (*receive)(struct ferry_ofi_mailbox *mailbox, const struct ferry_ofi_message *message, size_t bytes);
};

enum { FERRY_OFI_TRAYS = 32, FERRY_OFI_ENVELOPES = 256 };

/* Keeps receives posted, and passes on what they get. It starts as zeros. */
struct ferry_ofi_post_office {
    struct ferry_ofi_endpoint *endpoint;
    struct ferry_directory directory;
    uint64_t refused; /* messages */
    struct ferry_ofi_mr mr;
    /* A tray is for a receive, and an envelope for a letter that the provider cannot inject. */
    struct ferry_ofi_holder {
        struct ferry_ofi_request request;
        struct ferry_ofi_post_office *office;
        struct ferry_ofi_holder *next_unposted;
    } trays[FERRY_OFI_TRAYS], envelopes[FERRY_OFI_ENVELOPES], *unposted_trays, *unposted_envelopes;
    struct {
        struct ferry_ofi_message messages[FERRY_OFI_TRAYS];
        struct ferry_ofi_letter letters[FERRY_OFI_ENVELOPES];
    } contents;
};

/* Its `region` has to be deregistered, once the endpoint is shut. */
int ferry_ofi_mail_expect(struct ferry_ofi_post_office *office, struct ferry_ofi_endpoint *endpoint);

/* After each poll. Returns 0, or libfabric's code for a receive that it will try again. */
long ferry_ofi_mail_repost(struct ferry_ofi_post_office *office);

/* Gives it a key, and lists it. */
int ferry_ofi_mailbox_open(struct ferry_ofi_post_office *office, struct ferry_ofi_mailbox *mailbox,
                           bool (*receive)(struct ferry_ofi_mailbox *, const struct ferry_ofi_message *,
                                           size_t));

/* Returns false if it should be tried again. It may be lost all the same. */
bool ferry_ofi_mail_letter(struct ferry_ofi_post_office *office, fi_addr_t to,
                           struct ferry_ofi_letter letter);

#endif
