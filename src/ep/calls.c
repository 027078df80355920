/* Checking a call's arguments, laying out its messages, and running its kernels. */
#include <inttypes.h>

#include <ferry/suspend.h>

#include "base/clock.h"
#include "base/range.h"
#include "base/rounding.h"
#include "base/sized.h"
#include "base/thread.h"
#include "ep/ep.h"

/* ---- Shapes ---- */

static int check_shape(ferry_ep_shape shape)
{
    const struct {
        const char *name;
        int value, most;
    } fields[] = {{"max_tokens", shape.max_tokens, FERRY_EP_MAX_TOKENS},
                  {"hidden", shape.hidden, FERRY_EP_MAX_HIDDEN},
                  {"experts", shape.experts, FERRY_EP_MAX_EXPERTS},
                  {"top_k", shape.top_k, FERRY_EP_MAX_TOP_K}};
    for (size_t i = 0; i < FERRY_COUNT(fields); i++)
        if (fields[i].value < 1 || fields[i].value > fields[i].most)
            return ferry_fail(FERRY_ERR_ARGUMENT, "%s is %d; allowed: 1 to %d", fields[i].name,
                              fields[i].value, fields[i].most);
    if (shape.hidden % FERRY_EP_GROUP != 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "hidden is %d; allowed: a multiple of %d", shape.hidden,
                          FERRY_EP_GROUP);
    return FERRY_OK;
}

/* Fills in what follows from the call's kind, format and ranks. Returns the size of its longest message. */
static uint64_t lay_out(struct ferry_ep_call *call, ferry_ep_shape shape)
{
    const uint32_t tokens = call->terms.of.max_tokens = (uint32_t)shape.max_tokens;
    const uint32_t hidden = call->terms.of.hidden = (uint32_t)shape.hidden;
    const uint32_t top_k = call->terms.of.top_k = (uint32_t)shape.top_k;
    const bool combines = call->terms.of.kind == FERRY_EP_COMBINE;
    const bool is_fp8 = call->terms.of.format != FERRY_EP_BF16;
    call->terms.of.experts = (uint32_t)shape.experts;
    call->local = (uint32_t)ferry_divide_up(call->terms.of.experts, call->ranks);
    call->expert_rows = call->ranks * tokens;
    call->most_rows = combines ? tokens * MIN(top_k, call->local) : tokens;
    call->data_bytes = is_fp8 ? hidden : 2 * hidden;
    call->routes_offset = call->data_bytes + (is_fp8 ? hidden / FERRY_EP_GROUP * 4 : 0);
    call->row_bytes =
        (uint32_t)ferry_round_up(call->routes_offset + (combines ? 0 : 4 * (top_k + 1)), FERRY_EP_LINE);
    call->rows_offset = (uint32_t)ferry_round_up(
        sizeof(struct ferry_ep_header) + (uint64_t)call->local * (combines ? 8 * tokens : 4), FERRY_EP_LINE);
    return call->rows_offset + (uint64_t)call->most_rows * call->row_bytes;
}

int ferry_ep_scratch_bytes(ferry_ep_shape shape, int ranks, size_t *bytes)
{
    const int status = bytes ? check_shape(shape) : ferry_fail_null("bytes");
    if (status != FERRY_OK)
        return status;
    if (ranks < 1 || ranks > FERRY_EP_MAX_RANKS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "ranks is %d; allowed: 1 to %d", ranks, FERRY_EP_MAX_RANKS);
    /* No row is longer in fp8 than in bf16. */
    struct ferry_ep_call call = {.ranks = (uint32_t)ranks, .terms.of.kind = FERRY_EP_DISPATCH};
    const uint64_t dispatch_bytes = lay_out(&call, shape);
    call.terms.of.kind = FERRY_EP_COMBINE;
    const uint64_t combine_bytes = lay_out(&call, shape);
    *bytes =
        call.ranks * (sizeof(struct ferry_ep_area) + FERRY_EP_SLOTS * MAX(dispatch_bytes, combine_bytes));
    return FERRY_OK;
}

/* ---- Running ---- */

/* Gives each warp as long a chunk as keeps them all busy. Returns the blocks that have work. */
static uint32_t cut_rows(const ferry_ep *ep, enum ferry_ep_kernel kernel, uint32_t warps,
                         struct ferry_ep_call *call)
{
    const uint32_t vectors = call->data_bytes / sizeof(ferry_vector);
    const uint32_t tokens = call->terms.of.max_tokens, top_k = call->terms.of.top_k;
    /* The host does not know what arrives. This much does if all ranks send all they may, spread evenly. */
    const uint32_t rows = MAX(1, kernel == FERRY_EP_SUM_RESULTS ? call->tokens
                                 : kernel == FERRY_EP_PACK_TOKENS
                                     ? tokens * MIN(top_k, call->ranks)
                                     : tokens * top_k - call->is_whole * tokens * top_k / call->ranks);
    const uint32_t share = (uint32_t)ferry_divide_up(vectors, MAX(ep->blocks * warps / rows, 1));
    call->chunk = MAX((uint32_t)ferry_round_up(share, 32), kernel == FERRY_EP_SUM_RESULTS ? 32 : 128);
    call->chunks = (uint32_t)ferry_divide_up(vectors, call->chunk);
    return (uint32_t)ferry_divide_up(rows * call->chunks, warps / 4);
}

static int run_kernel(ferry_ep *ep, enum ferry_ep_kernel kernel, struct ferry_ep_call *call,
                      ferry_cuda_stream stream)
{
    const bool exchanges = kernel == FERRY_EP_EXCHANGE;
    const uint32_t threads = exchanges ? (uint32_t)ferry_round_up(call->ranks, 32)
                             : call->terms.of.kind == FERRY_EP_COMBINE ? ep->combine_threads
                                                                       : FERRY_EP_THREADS;
    const uint32_t blocks = exchanges                        ? 1
                            : kernel == FERRY_EP_SEND_TOKENS ? call->tokens + 1
                                                             : cut_rows(ep, kernel, threads / 32, call);
    if (ep->side == FERRY_SIDE_KERNEL)
        return ferry_ep_keep_error(ep, ferry_kernel_launch_early(ep->kernels[kernel], MIN(blocks, ep->blocks),
                                                                 threads, stream, call));
    ferry_ep_run_on_cpu(kernel, call);
    return FERRY_OK;
}

static int run(ferry_ep *ep, struct ferry_ep_call *call, ferry_cuda_stream stream)
{
    const bool combines = call->terms.of.kind == FERRY_EP_COMBINE;
    const bool has_data = combines || call->terms.of.kind == FERRY_EP_DISPATCH;
    int status = FERRY_OK;
    if (has_data && call->sends)
        status = run_kernel(ep, combines ? FERRY_EP_SEND_RESULTS : FERRY_EP_SEND_TOKENS, call, stream);
    if (status == FERRY_OK)
        status = run_kernel(ep, FERRY_EP_EXCHANGE, call, stream);
    if (status == FERRY_OK && has_data && call->receives)
        status = run_kernel(ep, combines ? FERRY_EP_SUM_RESULTS : FERRY_EP_PACK_TOKENS, call, stream);
    return status == FERRY_OK && ep->side == FERRY_SIDE_HOST ? ferry_ep_status(ep) : status;
}

/* Checks that the ep can make a call, and starts its description. */
static int begin(ferry_ep *ep, enum ferry_ep_kind kind, struct ferry_ep_call *call, ferry_cuda_stream stream)
{
    int status = ep ? ferry_comm_status(ep->comm) : ferry_fail_null("ep");
    if (status == FERRY_OK)
        status = ferry_thread_may_block();
    if (status == FERRY_OK)
        status = ferry_comm_check_resumed(ep->comm);
    if (status != FERRY_OK)
        return status;
    if (ep->side == FERRY_SIDE_HOST) /* the caller itself will wait for the other ranks */
        ferry_back_off_allow_sleeps(ep->ranks_on_node);
    *call = ep->base;
    call->terms.of.kind = kind;
    if (ferry_ep_status(ep) == FERRY_OK)
        return FERRY_OK;
    /* A failure that came after a call's exchange has not reached the peers yet. */
    call->terms.of.kind = FERRY_EP_BARRIER;
    if (!ep->has_error)
        run_kernel(ep, FERRY_EP_EXCHANGE, call, stream);
    return ferry_ep_status(ep);
}

/* Runs a call that exchanges messages: all of it, or with a `ticket` its sending half. */
static int start(ferry_ep *ep, struct ferry_ep_call *call, ferry_ticket *ticket, ferry_cuda_stream stream)
{
    const uint64_t number = ep->sends + 1;
    if (ep->tickets[number % 2] != 0)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "rank %u has not received the call before the last; only two can be in flight",
                          call->rank);
    ep->sends = number;
    call->sends = true;
    call->receives = call->is_whole = !ticket;
    if (ticket) {
        ticket->position = ep->tickets[number % 2] = number;
        ep->halves[number % 2] = *call;
    }
    return run(ep, call, stream);
}

/* ---- Arguments ---- */

struct array {
    const char *name;
    const void *pointer;
    unsigned alignment;
    bool is_needed;
};

static int check_array(const ferry_ep *ep, struct array array)
{
    const bool in_kernel = ep->side == FERRY_SIDE_KERNEL;
    enum ferry_residence residence = FERRY_RESIDES_FOR_BOTH;
    if (!array.is_needed)
        return FERRY_OK;
    if (!array.pointer)
        return ferry_fail_null(array.name);
    if ((uintptr_t)array.pointer % array.alignment != 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is %p, which is not aligned to %u bytes", array.name,
                          array.pointer, array.alignment);
    const int status = ep->gpu >= 0 ? ferry_gpu_find_residence(ep->gpu, array.pointer, &residence) : FERRY_OK;
    if (status == FERRY_OK && residence == (in_kernel ? FERRY_RESIDES_PAGEABLE : FERRY_RESIDES_ON_GPU))
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is %s", array.name,
                          in_kernel ? "pageable memory, which a kernel cannot reach"
                                    : "GPU memory, which the host cannot reach");
    return status;
}

static int check_call(const ferry_ep *ep, struct ferry_ep_call *call, ferry_ep_shape shape, int tokens,
                      enum ferry_datatype index_type)
{
    const bool combines = call->terms.of.kind == FERRY_EP_COMBINE;
    int status = check_shape(shape);
    if (status != FERRY_OK)
        return status;
    if (tokens < 0 || tokens > shape.max_tokens)
        return ferry_fail(FERRY_ERR_ARGUMENT, "tokens is %d; allowed: 0 to max_tokens, which is %d", tokens,
                          shape.max_tokens);
    if (index_type != FERRY_I32 && index_type != FERRY_I64)
        return ferry_fail(FERRY_ERR_ARGUMENT, "index_type is %d; allowed: FERRY_I32, FERRY_I64",
                          (int)index_type);
    if (call->terms.of.format > FERRY_EP_FP8_UE8M0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "format is %d; allowed: a ferry_ep_format",
                          (int)call->terms.of.format);
    if (lay_out(call, shape) > call->slot_bytes) {
        size_t needed = 0;
        ferry_ep_scratch_bytes(shape, (int)call->ranks, &needed);
        return ferry_fail(FERRY_ERR_LIMIT,
                          "%d tokens of %d elements, for %d of %d experts each, need a scratch_bytes of %zu",
                          shape.max_tokens, shape.hidden, shape.top_k, shape.experts, needed);
    }
    call->tokens = (uint32_t)tokens;
    call->has_wide_indices = index_type == FERRY_I64;
    const struct array arrays[] = {
        {"input", call->input, 16, combines || tokens > 0},
        {"output", call->output, 16, !combines || tokens > 0},
        {"indices", call->indices, call->has_wide_indices ? 8 : 4, tokens > 0},
        {"weights", call->weights, 4, combines && tokens > 0},
        {"scales", call->scales, 4, call->terms.of.format != FERRY_EP_BF16},
        {"counts", call->counts, 4, !combines},
        {"source_tokens", call->source_tokens, 4, true},
        {"ranges", call->ranges, 8, true},
        {"total_counts", call->total_counts, 4, call->total_counts != NULL},
        {"wait_ns", call->wait_ns, 8, call->wait_ns != NULL},
    };
    for (size_t i = 0; i < FERRY_COUNT(arrays) && status == FERRY_OK; i++)
        status = check_array(ep, arrays[i]);
    return status;
}

static int name_rank(const ferry_ep *ep, int status)
{
    return ferry_fail(status, "on rank %u, %s", ep->base.rank, ferry_last_error());
}

/* ---- The calls ---- */

int ferry_ep_dispatch_sized(ferry_ep *ep, const ferry_ep_dispatch_args *args, size_t size,
                            ferry_ticket *ticket, ferry_cuda_stream stream)
{
    FERRY_RANGE(ep ? ep->comm : NULL, "ferry_ep_dispatch");
    struct ferry_ep_call call;
    ferry_ep_dispatch_args given;
    int status = args ? begin(ep, FERRY_EP_DISPATCH, &call, stream) : ferry_fail_null("args");
    if (status != FERRY_OK)
        return status;
    ferry_copy_sized(&given, sizeof(given), args, size);
    call.terms.of.format = given.format;
    call.input = given.input;
    call.indices = given.indices;
    call.output = given.output;
    call.scales = given.scales;
    call.counts = given.counts;
    call.source_tokens = given.source_tokens;
    call.ranges = given.ranges;
    call.total_counts = given.total_counts;
    call.wait_ns = given.wait_ns;
    status = check_call(ep, &call, given.shape, given.tokens, given.index_type);
    return status == FERRY_OK ? start(ep, &call, ticket, stream) : name_rank(ep, status);
}

int ferry_ep_combine_sized(ferry_ep *ep, const ferry_ep_combine_args *args, size_t size, ferry_ticket *ticket,
                           ferry_cuda_stream stream)
{
    FERRY_RANGE(ep ? ep->comm : NULL, "ferry_ep_combine");
    struct ferry_ep_call call;
    ferry_ep_combine_args given;
    int status = args ? begin(ep, FERRY_EP_COMBINE, &call, stream) : ferry_fail_null("args");
    if (status != FERRY_OK)
        return status;
    ferry_copy_sized(&given, sizeof(given), args, size);
    call.input = given.input;
    call.source_tokens = (int32_t *)given.source_tokens; /* a combine only reads these two */
    call.ranges = (int64_t *)given.ranges;
    call.indices = given.indices;
    call.weights = given.weights;
    call.output = given.output;
    call.wait_ns = given.wait_ns;
    status = check_call(ep, &call, given.shape, given.tokens, given.index_type);
    return status == FERRY_OK ? start(ep, &call, ticket, stream) : name_rank(ep, status);
}

int ferry_ep_receive(ferry_ep *ep, ferry_ticket ticket, ferry_cuda_stream stream)
{
    FERRY_RANGE(ep ? ep->comm : NULL, "ferry_ep_receive");
    struct ferry_ep_call call;
    const int status = begin(ep, FERRY_EP_BARRIER, &call, stream);
    if (status != FERRY_OK)
        return status;
    if (ticket.position == 0 || ep->tickets[ticket.position % 2] != ticket.position)
        return ferry_fail(FERRY_ERR_ARGUMENT, "on rank %u, the call with ticket %" PRIu64 " is not in flight",
                          call.rank, ticket.position);
    ep->tickets[ticket.position % 2] = 0;
    call = ep->halves[ticket.position % 2];
    call.sends = false;
    call.receives = true;
    call.age = (uint32_t)(ep->sends - ticket.position);
    return run(ep, &call, stream);
}

int ferry_ep_barrier(ferry_ep *ep, ferry_cuda_stream stream)
{
    struct ferry_ep_call call;
    const int status = begin(ep, FERRY_EP_BARRIER, &call, stream);
    call.rows_offset = sizeof(struct ferry_ep_header);
    return status == FERRY_OK ? start(ep, &call, NULL, stream) : status;
}

int ferry_ep_reset(ferry_ep *ep, ferry_cuda_stream stream)
{
    struct ferry_ep_call call;
    const int status = begin(ep, FERRY_EP_RESET, &call, stream);
    if (status != FERRY_OK)
        return status;
    ep->tickets[0] = ep->tickets[1] = 0;
    return start(ep, &call, NULL, stream);
}

int ferry_ep_set_mask(ferry_ep *ep, int rank, int is_masked, ferry_cuda_stream stream)
{
    struct ferry_ep_call call;
    const int status = begin(ep, FERRY_EP_SET_MASK, &call, stream);
    if (status != FERRY_OK)
        return status;
    if ((uint32_t)rank >= call.ranks)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is %d; allowed: 0 to %u", rank, call.ranks - 1);
    call.mask_rank = (uint32_t)rank;
    call.is_masked = is_masked != 0;
    return run(ep, &call, stream);
}

int ferry_ep_get_masks(ferry_ep *ep, int32_t *masks, ferry_cuda_stream stream)
{
    struct ferry_ep_call call;
    int status = begin(ep, FERRY_EP_GET_MASKS, &call, stream);
    if (status == FERRY_OK)
        status = check_array(ep, (struct array){"masks", masks, sizeof(*masks), true});
    call.masks = masks;
    return status == FERRY_OK ? run(ep, &call, stream) : status;
}
