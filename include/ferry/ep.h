/*
 * Expert parallelism: the low-latency dispatch and combine of a mixture-of-experts layer. A dispatch sends
 * each token to the ranks of its top-k experts, and packs what arrives by expert. A combine sends the
 * experts' results back, and sums them with their weights. docs/ep.md has an example.
 *
 * All ranks must make the same dispatches, combines, barriers and resets in the same order. A ferry_ep runs
 * one call at a time, so put its calls on one stream or order them yourself, and make them from one thread at
 * a time.
 *
 * On a GPU, a call returns once it is queued, and can be captured in a graph. If it fails when it runs, the
 * stream goes on, later calls fail too, and ferry_ep_status() says why. With FERRY_SIDE_HOST the calling
 * thread does the work, with the same results, and `stream` is ignored.
 */
#ifndef FERRY_EP_H
#define FERRY_EP_H

#include "stream.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An expert-parallel context, or "ep": the scratch memory, the channels and the masks of one rank. */
typedef struct ferry_ep ferry_ep;

/* The most ranks in an ep. */
#define FERRY_EP_MAX_RANKS 512

/* An ep takes its channels' tags from this value on, which is within those of the collectives. */
#define FERRY_EP_TAGS 0xef000000U

/*
 * What all ranks must agree on in a call. Each rank has room for `local = ceil(experts / ranks)` experts, and
 * expert `e` is number `e % local` on rank `e / local`. An expert has room for `rows = ranks * max_tokens`.
 */
typedef struct ferry_ep_shape {
    int max_tokens; /* that a rank may send: 1 to 16,384 */
    int hidden;     /* the elements in a token: a multiple of 128, up to 1,048,576 */
    int experts;    /* on all ranks together: 1 to 4,096 */
    int top_k;      /* the indices that a token has: 1 to 32 */
} ferry_ep_shape;

/* ---- Contexts ---- */

/* A call that fails when it runs fails its ep, with one of the ep errors, until a ferry_ep_reconnect(). */

/*
 * Ep errors:
 *   FERRY_ERR_ARGUMENT if an index or a range in this rank's arrays is not allowed, or if graphs ran the
 *     halves of calls in an order that is not allowed;
 *   FERRY_ERR_REMOTE if that has happened on another rank, which may show only in a later call, or a rank has
 *     sent a malformed message;
 *   FERRY_ERR_MISMATCH if ranks differ in the call, its shape or its format;
 *   FERRY_ERR_ABORTED if this rank has aborted;
 *   FERRY_ERR_TIMEOUT if a rank has not done its part by the deadline, unless the ep `masks_failures`;
 *   the channel errors, such as FERRY_ERR_PEER_GONE if a rank has exited, with the same exception;
 *   the resource errors, if a kernel could not be launched.
 */

/* The options of an ep. A zeroed struct has the defaults. The communicator's settings decide the rest. */
typedef struct ferry_ep_options {
    enum ferry_side side;  /* who does the work; the same on all ranks */
    int masks_failures;    /* a rank that has gone, or is silent at the deadline, is masked and is no error */
    int blocks;            /* the most thread blocks that a call takes; 0 lets Ferry choose */
    int64_t timeout_ms;    /* the deadline of a wait for a rank; 0 for FERRY_TIMEOUT_MS, or FERRY_NONE */
    const char *transport; /* of the port channels; NULL for the communicator's setting */
} ferry_ep_options;

/*
 * Gives the scratch memory that each of `ranks` needs for calls of that shape, or of any smaller one.
 * Errors: FERRY_ERR_ARGUMENT if `bytes` is NULL, or the shape or `ranks` is not allowed.
 */
int ferry_ep_scratch_bytes(ferry_ep_shape shape, int ranks, size_t *bytes);

/*
 * Collective. Creates an ep with `scratch_bytes` for what it receives. If the call fails on one rank, it
 * fails on all. NULL `options` are the defaults.
 *
 * A rank stores straight to the peers whose memory it can map, within its group of FERRY_ISLAND_SIZE
 * consecutive ranks. For each other peer it takes another `scratch_bytes / ranks` to put from. A suspend of
 * the communicator gives none of that memory back.
 * Errors: the agreement errors; the region errors; the open errors; FERRY_ERR_ARGUMENT if an option is not
 * allowed, or `scratch_bytes` is too small for any call; FERRY_ERR_LIMIT for over FERRY_EP_MAX_RANKS;
 * FERRY_ERR_MISMATCH if the ranks' sides or sizes differ.
 */
int ferry_ep_create_sized(ferry_comm *comm, size_t scratch_bytes, const ferry_ep_options *options,
                          size_t size, ferry_ep **ep);
#define ferry_ep_create(comm, scratch_bytes, options, ep) \
    ferry_ep_create_sized(comm, scratch_bytes, options, sizeof(ferry_ep_options), ep)

/*
 * Collective. Lets replacements join, by moving the ep to another communicator with as many ranks, in which
 * this rank has the same number and GPU. Each replacement calls ferry_ep_create() on that communicator
 * instead. If no rank has gone, it may be the ep's own. Afterwards no rank is masked, the ep has no failure,
 * and graphs that hold its calls are still good.
 *
 * Call it once the ep's calls have finished, and before you destroy the old communicator. If a rank of that
 * is only stopped, abort it first, or the call waits for a deadline. After an error, launch no such graph,
 * and keep both communicators until you have reconnected or destroyed the ep.
 * Errors: the usage errors; the agreement errors; the region errors; the open errors; FERRY_ERR_ARGUMENT if
 * the size, the rank or the GPU differs; FERRY_ERR_MISMATCH if the ranks' sides or sizes differ.
 */
int ferry_ep_reconnect(ferry_ep *ep, ferry_comm *comm);

/*
 * Destroys an ep. Call it once the ep's calls have finished, and before you destroy the communicator. It
 * waits for the ranks that map this rank's memory to call it too, or to exit. NULL is allowed.
 *
 * The ep is gone after any result but a usage error. What could not be closed is freed with the communicator.
 * Errors: the teardown errors.
 */
int ferry_ep_destroy(ferry_ep *ep);

/*
 * Returns FERRY_OK if none of the calls that have run so far has failed. It does not wait for those that are
 * queued. Any thread may call it, except during a reconnect or a destroy.
 * Errors: the ep errors; FERRY_ERR_ARGUMENT if `ep` is NULL.
 */
int ferry_ep_status(ferry_ep *ep);

/* ---- Dispatch and combine ---- */

/*
 * All arrays are the caller's, are contiguous, and must not overlap. Those of tokens must be aligned to 16
 * bytes, and the others to their elements. A call that is refused for one of the first three reasons below
 * changes nothing, so the other ranks go on waiting for it.
 */

/*
 * Ep call errors:
 *   the communicator errors;
 *   FERRY_ERR_ARGUMENT if the shape, the number of tokens, a type or an alignment is not allowed, the ep's
 *     side cannot reach an array, or the call before the last has not been received;
 *   FERRY_ERR_LIMIT if the shape needs more scratch memory than the ep has;
 *   the ep errors, from an earlier call, or from this one if it runs on the host.
 */

/*
 * How a dispatch delivers tokens. The fp8 formats are e4m3 with a scale for each 128 elements, by which to
 * multiply them. Let `m` be their largest magnitude, or 1e-4 if that is larger. The scale is then
 * `m * (1.0F / 448)`, and an element is the nearest e4m3 to `x * (448 / m)`, or to `x / scale` if the scale
 * is rounded up.
 */
enum ferry_ep_format {
    FERRY_EP_BF16,
    FERRY_EP_FP8,       /* scales are f32, as [local][hidden / 128][rows] */
    FERRY_EP_FP8_POW2,  /* the same, rounded up to powers of two */
    FERRY_EP_FP8_UE8M0, /* their exponent bytes, as [local][ceil(hidden / 512)][rows][4], padded with 0 */
};

/*
 * The description of one dispatch. An index is an expert's number, or -1 for none. An expert that a token
 * names twice gets the token once.
 *
 * An expert's rows are in the order of their source ranks, and then of their tokens. Rows from its count on
 * are not written. A dispatch that fails gives every expert a count of 0.
 */
typedef struct ferry_ep_dispatch_args {
    ferry_ep_shape shape;
    int tokens;                     /* on this rank: 0 to `max_tokens` */
    enum ferry_datatype index_type; /* FERRY_I32 or FERRY_I64 */
    enum ferry_ep_format format;    /* the same on all ranks */
    const void *input;              /* bf16 [tokens][hidden]; may be NULL without tokens */
    const void *indices;            /* [tokens][top_k]; likewise */
    void *output;                   /* bf16 or e4m3 [local][rows][hidden] */
    void *scales;                   /* as the format says; not used for bf16 */
    int32_t *counts;                /* [local]: the rows that each expert got */
    int32_t *source_tokens;         /* [local][rows]: each row's token on the rank that sent it */
    int64_t *ranges;                /* [local][ranks]: each source's first row << 32 | its number of rows */
    int32_t *total_counts;          /* [local], to which `counts` is added; or NULL */
    int64_t *wait_ns;               /* [ranks], to which the time spent waiting for each is added; or NULL */
} ferry_ep_dispatch_args;

/*
 * The description of one combine. `source_tokens` and `ranges` are a dispatch's, which may serve any number
 * of combines. `indices` are that dispatch's too, but more of them may be -1.
 *
 * A token's output starts from 0 in f32. For each of its indices in turn, the expert's row times the weight
 * is rounded to f32 and added. The sum is rounded to the nearest bf16. A combine that fails writes NaN for
 * each token that it cannot sum.
 */
typedef struct ferry_ep_combine_args {
    ferry_ep_shape shape;
    int tokens;                     /* on this rank: 0 to `max_tokens` */
    enum ferry_datatype index_type; /* FERRY_I32 or FERRY_I64 */
    const void *input;              /* bf16 [local][rows][hidden]: the experts' results */
    const int32_t *source_tokens;   /* [local][rows] */
    const int64_t *ranges;          /* [local][ranks] */
    const void *indices;            /* [tokens][top_k]; may be NULL without tokens */
    const float *weights;           /* [tokens][top_k]; likewise */
    void *output;                   /* bf16 [tokens][hidden]; likewise */
    int64_t *wait_ns;               /* [ranks], to which the time spent waiting for each is added; or NULL */
} ferry_ep_combine_args;

/*
 * Dispatches this rank's tokens, and receives those of its experts. A token crosses to a rank once, however
 * many of its experts are there.
 *
 * With a `ticket`, the call only sends, and waits for no rank. That is what ferry_ep_dispatch_send() passes.
 * The stream's later work may then change `input` and `indices`, and ferry_ep_receive() fills the rest.
 * Errors: the ep call errors.
 */
int ferry_ep_dispatch_sized(ferry_ep *ep, const ferry_ep_dispatch_args *args, size_t size,
                            ferry_ticket *ticket, ferry_cuda_stream stream);
#define ferry_ep_dispatch(ep, args, stream) \
    ferry_ep_dispatch_sized(ep, args, sizeof(ferry_ep_dispatch_args), NULL, stream)

/* The sending half of ferry_ep_dispatch(), which gives a ticket for ferry_ep_receive(). */
#define ferry_ep_dispatch_send(ep, args, ticket, stream) \
    ferry_ep_dispatch_sized(ep, args, sizeof(ferry_ep_dispatch_args), ticket, stream)

/*
 * Returns the experts' results to their tokens' ranks, and sums those of this rank's tokens.
 *
 * With a `ticket`, the call only sends, and waits for no rank. That is what ferry_ep_combine_send() passes.
 * The stream's later work may then change `input`, `source_tokens` and `ranges`. ferry_ep_receive() reads
 * `indices` and `weights`, and fills `output`.
 * Errors: the ep call errors.
 */
int ferry_ep_combine_sized(ferry_ep *ep, const ferry_ep_combine_args *args, size_t size, ferry_ticket *ticket,
                           ferry_cuda_stream stream);
#define ferry_ep_combine(ep, args, stream) \
    ferry_ep_combine_sized(ep, args, sizeof(ferry_ep_combine_args), NULL, stream)

/* The sending half of ferry_ep_combine(), which gives a ticket for ferry_ep_receive(). */
#define ferry_ep_combine_send(ep, args, ticket, stream) \
    ferry_ep_combine_sized(ep, args, sizeof(ferry_ep_combine_args), ticket, stream)

/*
 * Makes the receiving half of the dispatch or combine that gave the ticket. No SM is held between the halves.
 * One other call may start between them, so two can be in flight, and they may be received in either order.
 * One rank may make in halves a call that another makes whole. A graph does not keep the ticket: each replay
 * receives the latest call, or the one before it if that was so in the capture.
 * Errors: the ep call errors; FERRY_ERR_ARGUMENT if the ticket is not in flight.
 */
int ferry_ep_receive(ferry_ep *ep, ferry_ticket ticket, ferry_cuda_stream stream);

/*
 * Holds up the stream's later work until every rank that is not masked has reached this call. It finds a
 * failed rank as a dispatch does.
 * Errors: the ep call errors.
 */
int ferry_ep_barrier(ferry_ep *ep, ferry_cuda_stream stream);

/* ---- Masks ---- */

/*
 * A rank neither sends to nor waits for a rank that it has masked. That rank's tokens do not arrive, and its
 * experts add nothing to a sum. A rank that has masked itself treats all ranks so. Each rank has its own
 * masks, and the calls on them are ordered on the stream.
 *
 * With `masks_failures`, a rank that has gone is masked at once, and a silent one at the deadline. A rank
 * that is itself waiting for a silent one gets a second deadline.
 */

/*
 * Masks `rank`, or with an `is_masked` of 0 unmasks it. Two ranks that are both alive should mask each other,
 * and unmask each other, between the same two steps, and both keep making their calls. A rank that was masked
 * for a failure, or between the halves of a call, stays masked until a reset.
 * Errors: the ep call errors; FERRY_ERR_ARGUMENT if there is no such rank.
 */
int ferry_ep_set_mask(ferry_ep *ep, int rank, int is_masked, ferry_cuda_stream stream);

/*
 * Writes 1 for each masked rank, and 0 for each other, to the array `masks`, which the ep's side must reach.
 * Errors: the ep call errors.
 */
int ferry_ep_get_masks(ferry_ep *ep, int32_t *masks, ferry_cuda_stream stream);

/*
 * Clears all masks, and gives up the calls that are in flight. Every live rank calls it, masked or not, and
 * it waits for them as a barrier does. They are then in step again, whichever other calls each has missed.
 * With `masks_failures`, a rank that does not come is masked anew. Reconnect before 2,000,000 resets.
 * Errors: the ep call errors.
 */
int ferry_ep_reset(ferry_ep *ep, ferry_cuda_stream stream);

#ifdef __cplusplus
}
#endif

#endif
