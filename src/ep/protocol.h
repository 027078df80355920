/*
 * What the host code and the kernels share: messages, a rank's state, and the arguments of a call.
 *
 * In each call, every rank pushes one message to every rank that it has not masked, and nobody reads another
 * rank's memory. A rank's inbox has an area for each source, with a signal word and four slots. A source
 * writes only to its own area, so one that was masked and writes late harms no other. It writes there
 * directly if it maps the inbox. Otherwise it builds the message in an area of its outbox, and puts that.
 *
 * A pair's message n takes slot n % 4, and needs no acknowledgement. At most two calls are in flight, so a
 * rank that sends n has received the peer's n - 2, and the peer sent that after it had finished with n - 4.
 * That also frees the outbox. A rank that skips a receive breaks this chain, so it sends nothing more to that
 * peer until a reset, in which each waits for the other.
 */
#ifndef FERRY_EP_PROTOCOL_H
#define FERRY_EP_PROTOCOL_H

#include <ferry/device.h>
#include <ferry/ep.h>

enum {
    FERRY_EP_MAX_TOKENS = 1 << 14,
    FERRY_EP_MAX_HIDDEN = 1 << 20,
    FERRY_EP_MAX_EXPERTS = 4096,
    FERRY_EP_MAX_TOP_K = 32,
    FERRY_EP_GROUP = 128, /* the elements that share a scale */
    FERRY_EP_LINE = 128,  /* parts of a message start at multiples of this */
    FERRY_EP_SLOTS = 4,
    FERRY_EP_THREADS = 512,
    FERRY_EP_IN_FLIGHT = 8, /* the vectors that a thread loads before it stores them */
};

/*
 * A signal word holds twice the number of the source's latest message, and these flags. A reset moves all
 * numbers on to the next multiple of FERRY_EP_EPOCH.
 */
#define FERRY_EP_IS_WAITING ((ferry_u64)1)
#define FERRY_EP_HAS_FAILED ((ferry_u64)1 << 62)
#define FERRY_EP_EPOCH ((ferry_u64)1 << 40)

enum ferry_ep_kind {
    FERRY_EP_DISPATCH,
    FERRY_EP_COMBINE,
    FERRY_EP_BARRIER,
    FERRY_EP_RESET,
    FERRY_EP_SET_MASK,
    FERRY_EP_GET_MASKS,
};

/* What the ranks must agree on in a call. */
union ferry_ep_terms {
    struct {
        ferry_u32 kind, format, max_tokens, hidden, experts, top_k;
    } of;
    ferry_u32 word[6];
};

enum ferry_ep_cause {
    FERRY_EP_BAD_INDEX,    /* `value` for token `at`, which is not below `limit` */
    FERRY_EP_NO_ROW,       /* from expert `value` for token `at` */
    FERRY_EP_BAD_RANGE,    /* `value` for source `at` */
    FERRY_EP_MANY_ROWS,    /* `value` for source `at`, which is above `limit` */
    FERRY_EP_BAD_TOKEN,    /* `value` of source `at`, which is not below `limit` */
    FERRY_EP_BAD_ORDER,    /* of halves */
    FERRY_EP_BAD_MESSAGE,  /* from rank `at` */
    FERRY_EP_LOST_PEER,    /* rank `at` */
    FERRY_EP_OUT_OF_STEP,  /* with rank `at` */
    FERRY_EP_TERM_DIFFERS, /* plus the term's number: rank `at` has `value`, and not `limit` */
};

struct ferry_ep_failure {
    ferry_u64 status;
    int64_t value, limit;
    ferry_u32 cause, rank, at; /* `rank` has found it */
};

/* The start of an area, which the slots follow. */
struct __attribute__((aligned(FERRY_EP_LINE))) ferry_ep_area {
    ferry_u64 signal;
    struct ferry_ep_failure failure;
};

/*
 * The start of a message, which a table and the rows follow.
 *
 * In a dispatch, the table has the number of tokens for each local expert. A row has a token, its scales, a
 * route for each of its indices, and its number. A route is the local expert << 16 | the token's place among
 * those that the source sends to that expert.
 *
 * In a combine, the table has an entry for each local expert and token: the call's tag << 32 | the row.
 */
struct __attribute__((aligned(FERRY_EP_LINE))) ferry_ep_header {
    ferry_u64 call;
    union ferry_ep_terms terms;
    ferry_u32 rows;
};

enum ferry_ep_mask { FERRY_EP_UNMASKED, FERRY_EP_MASKED, FERRY_EP_LOST };

/* What a rank keeps for each rank, itself included. */
struct __attribute__((aligned(FERRY_EP_LINE))) ferry_ep_peer {
    struct ferry_ep_area *to, *from;
    ferry_u64 sent;       /* the number of the latest message to it */
    ferry_u64 awaited[2]; /* that of its message in each call in flight, or 0 */
    const char *message;  /* that is being received from it, or NULL */
    ferry_u64 mask, outbox_offset, rows_out;
    ferry_u32 rows_in, is_far;
    ferry_ref inbox, outbox;
    ferry_port port;
};

/* It is in the side's own memory, so that graphs replay. The peers follow it. */
struct __attribute__((aligned(FERRY_EP_LINE))) ferry_ep_state {
    ferry_u64 calls;
    ferry_u64 in_flight[2]; /* calls by their parity, or 0 */
    ferry_u64 has_told;     /* the peers of its failure */
    struct ferry_ep_failure failure;
};

/* The argument of every kernel. */
struct ferry_ep_call {
    struct ferry_ep_state *state;
    struct ferry_ep_failure *report; /* in host memory */
    ferry_u64 slot_bytes, timeout_ns;
    ferry_u32 rank, ranks, masks_failures;

    union ferry_ep_terms terms;
    ferry_u32 sends, receives, is_whole;
    ferry_u32 age; /* of a receive: the calls that were sent after its own */
    ferry_u32 tokens, has_wide_indices;
    ferry_u32 local, expert_rows, most_rows; /* the last is for one message */
    ferry_u32 rows_offset, row_bytes, data_bytes, routes_offset;
    ferry_u32 chunk, chunks; /* a warp takes `chunk` vectors of a row at a time */
    ferry_u32 mask_rank, is_masked;

    const char *input;
    const void *indices;
    const float *weights;
    char *output, *scales;
    int32_t *counts, *source_tokens, *total_counts, *masks;
    int64_t *ranges, *wait_ns;
};

/* A call is up to three kernels, in this order. Only the exchange waits, and it has one block. */
enum ferry_ep_kernel {
    FERRY_EP_SEND_TOKENS,
    FERRY_EP_SEND_RESULTS,
    FERRY_EP_EXCHANGE,
    FERRY_EP_PACK_TOKENS,
    FERRY_EP_SUM_RESULTS,
    FERRY_EP_KERNELS
};

/* Runs a kernel on the calling thread, as a grid of one thread. */
void ferry_ep_run_on_cpu(enum ferry_ep_kernel kernel, const struct ferry_ep_call *call);

#endif
