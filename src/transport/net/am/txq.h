/*
 * The poster's end of a link. The progress thread takes descriptors from its submit queue (txq.c), and sends
 * them in batches (batch.c).
 */
#ifndef FERRY_TRANSPORT_NET_AM_TXQ_H
#define FERRY_TRANSPORT_NET_AM_TXQ_H

#include "transport/net/am/internal.h"
#include "transport/net/am/packing.h"
#include "transport/net/submit_queue.h"

enum { FERRY_AM_BATCH_PIECES = 128 };

/* The part of a batch that the back end reads or writes, and so may have to register. */
struct ferry_am_scratch {
    uint64_t
        words[FERRY_AM_BATCH_PIECES + 1]; /* the pieces' inline values, and the byte that flushes a GPU */
    struct ferry_am_header header;        /* of the PACKED message, whose payload follows */
};

struct ferry_am_batch {
    struct ferry_am_txq *txq;
    struct ferry_am_scratch *scratch;
    uint64_t descs; /* that are complete with it, since the start of the txq */

    struct ferry_packer packer;
    char *word_to;               /* for the word that the PACKED message asks for, or NULL */
    uint64_t sent_ns, resend_ns; /* when that was sent, and how long its ACK may take */
    bool must_send, must_flush;  /* the PACKED message, and the RMA writes */
    bool awaits_ack;
    bool has_packed_data, takes_no_pieces; /* on an ordered link */
    unsigned awaited_gets, requests;
    unsigned piece_count, pieces_sent;
    struct ferry_am_rkey *gpu_rkey; /* of the last byte that it wrote to a GPU, or NULL */
    uint64_t gpu_address;

    struct ferry_am_request packed_request, flush_request;
    /* A descriptor that is not packed, or part of a long one. With RMA, only the request is used. */
    struct ferry_am_piece {
        struct ferry_am_request request;
        struct ferry_am_header header;
        char *local;
        bool awaits_data;
    } pieces[FERRY_AM_BATCH_PIECES];
};

/* What the handshake has settled. */
struct ferry_am_txq_params {
    struct ferry_token passive_ep_key;
    uint32_t max_payload;
    bool has_rma, packs, wakes_target, loops_back;
};

struct ferry_am_txq {
    struct ferry_key_entry entry;
    struct ferry_am_ctx *ctx;
    int rank;
    _Atomic(struct ferry_am_ep *) ep; /* NULL until `params` is set */
    struct ferry_am_txq_params params;
    struct ferry_am_mr scratch_mr;

    uint64_t sent, done;   /* batches. The one with a serial lies at serial % FERRY_AM_WINDOW. */
    uint64_t fence_serial; /* on an ordered link, the batch that a fenced op must wait for */
    unsigned requests;     /* that the back end has */
    bool has_posted;       /* the back end has taken something */
    struct ferry_error failure;
    uint64_t failed_ns;
    bool has_reported; /* the failure, which the proxy may now be reading */
    bool has_sent_fin;
    struct ferry_deferred_call ending;
    struct ferry_am_txq *next, **place;

    /* Most of the rest, and of the scratch memory behind it, stays untouched until it is needed. */
    struct ferry_submit_queue queue;
    struct ferry_am_batch batches[FERRY_AM_WINDOW];
};

/* Waits for the progress thread, except for a GPU's, which may be in the driver. */
int ferry_am_txq_create(struct ferry_am_ctx *ctx, int rank, struct ferry_am_txq **txq);

/* Does not wait. Ops that are still in flight take a connected endpoint with them. */
void ferry_am_txq_destroy(struct ferry_am_txq *txq);

/* ---- For the progress thread ---- */

/* Returns false if the message is malformed. */
bool ferry_am_txq_receive(struct ferry_am_txq *txq, const struct ferry_am_header *header, const void *payload,
                          size_t bytes);

/* As ferry_am_locate(). */
char *ferry_am_txq_locate(struct ferry_am_txq *txq, const struct ferry_am_header *header, size_t bytes);

void ferry_am_txqs_give_up(struct ferry_am_ctx *ctx);

/* Frees the draining txqs that the back end can no longer touch. */
void ferry_am_txqs_reap(struct ferry_am_ctx *ctx);

static inline bool ferry_am_txq_works(struct ferry_am_txq *txq)
{
    if (txq->failure.status == FERRY_OK && txq->ep->failure.status != FERRY_OK)
        txq->failure = txq->ep->failure;
    return txq->failure.status == FERRY_OK;
}

/* Takes the descriptors that fit, and starts their RMA. Returns false if the back end had room for none. */
bool ferry_am_batch_fill(struct ferry_am_batch *batch, uint64_t serial, uint64_t published);

/* Sends what is left to send. Returns whether the batch is complete. */
bool ferry_am_batch_progress(struct ferry_am_batch *batch);

/* The get that such a DATA answers, or NULL. */
struct ferry_am_piece *ferry_am_batch_find_get(struct ferry_am_batch *batch,
                                               const struct ferry_am_header *reply, size_t bytes);

/* Takes an ACK, NAK or DATA. Returns false if it is malformed. */
bool ferry_am_batch_receive(struct ferry_am_batch *batch, const struct ferry_am_header *reply,
                            const void *payload, size_t bytes);

#endif
