/* Making a ferry_ep, connecting it to its peers, and ending it. */
#include "ep/ep.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/agree.h"
#include "base/clock.h"
#include "base/range.h"
#include "base/settings.h"
#include "base/sized.h"
#include "base/thread.h"
#include "device/gpu.h"
#include "device/memory.h"

#ifdef FERRY_HAS_CUDA
extern const unsigned char ferry_ep_fatbin[];
#else
static const unsigned char ferry_ep_fatbin[1];
#endif

/* Rank 0's picks the channels' tag, so that none matches what a failed attempt has opened. */
static _Atomic uint64_t next_serial;

/* What the ranks exchange at each step of connecting. */
struct params {
    int32_t status, side;
    uint64_t slot_bytes, serial;
};

static int gather(void *comm, const void *mine, void *all, size_t bytes)
{
    return ferry_allgather(comm, mine, all, bytes);
}

/* Fails on all ranks if it fails on one. Otherwise all get the same unused tag. */
static int agree(ferry_comm *comm, ferry_ep *ep, int status)
{
    const int ranks = ferry_comm_size(comm);
    struct params own = {0, ep ? (int32_t)ep->side : 0, ep ? ep->base.slot_bytes : 0, next_serial++};
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    /* If this is NULL, the allgather fails on all ranks. */
    struct params *all = calloc((size_t)ranks, MAX(sizeof(error), sizeof(*all)));
    ferry_error_keep(&error, all ? FERRY_OK : ferry_fail_memory("expert parallelism"));
    status = ferry_agree(gather, comm, ranks, &error, &own.status, all, sizeof(own));
    for (int rank = 0; all && ep && rank < ranks && status == FERRY_OK; rank++) {
        ep->tag = FERRY_EP_TAGS + (uint32_t)(all[0].serial % (FERRY_TEAM_TAGS - FERRY_EP_TAGS));
        if (all[rank].side != all[0].side)
            status = ferry_fail(FERRY_ERR_MISMATCH, "rank %d runs its ep on the %s, and rank 0 does not",
                                rank, all[rank].side == FERRY_SIDE_KERNEL ? "GPU" : "host");
        else if (all[rank].slot_bytes != all[0].slot_bytes)
            status = ferry_fail(FERRY_ERR_MISMATCH,
                                "scratch_bytes differs: rank %d has room for messages of %" PRIu64
                                " bytes, and rank 0 for %" PRIu64,
                                rank, all[rank].slot_bytes, all[0].slot_bytes);
    }
    free(all);
    return status;
}

static int allocate(const ferry_ep *ep, size_t bytes, void **pointer)
{
    return ferry_alloc(ep->comm, ep->side == FERRY_SIDE_KERNEL ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, bytes,
                       pointer);
}

static size_t area_bytes(const ferry_ep *ep)
{
    return sizeof(struct ferry_ep_area) + FERRY_EP_SLOTS * ep->base.slot_bytes;
}

static size_t state_bytes(const ferry_ep *ep)
{
    return sizeof(struct ferry_ep_state) + ep->base.ranks * sizeof(struct ferry_ep_peer);
}

/* Opens a channel to each peer, maps those that can be, and makes an outbox for the others. */
static int open_links(ferry_ep *ep)
{
    const ferry_channel_options options = {.tag = ep->tag,
                                           .poster = ep->side,
                                           .waiter = ep->side,
                                           .transport = ep->transport[0] ? ep->transport : NULL};
    const int own = (int)ep->base.rank;
    size_t outbox_bytes = 0;
    ferry_options settings;
    ferry_comm_options(ep->comm, &settings);
    int status = FERRY_OK;
    for (int rank = 0; rank < (int)ep->base.ranks && status == FERRY_OK; rank++) {
        struct ferry_ep_link *link = &ep->links[rank];
        ferry_view view = {NULL, 0};
        if (rank == own)
            continue;
        status = ferry_channel_open(ep->comm, rank, &options, &link->channel);
        if (status == FERRY_OK && rank / settings.island_size == own / settings.island_size) {
            status = ferry_region_map(ep->inbox_region, rank, ep->side, &view);
            status = status == FERRY_ERR_UNSUPPORTED ? FERRY_OK : status;
        }
        link->mapped = view.base;
        outbox_bytes += link->mapped ? 0 : area_bytes(ep);
    }
    if (status == FERRY_OK && outbox_bytes > 0)
        status = allocate(ep, outbox_bytes, &ep->outbox);
    if (status == FERRY_OK && outbox_bytes > 0)
        status = ferry_region_register(ep->comm, ep->outbox, outbox_bytes, &ep->outbox_region);
    return status;
}

static void describe_peers(const ferry_ep *ep, struct ferry_ep_peer *peers)
{
    uint64_t outbox_offset = 0;
    for (uint32_t rank = 0; rank < ep->base.ranks; rank++) {
        struct ferry_ep_peer *peer = &peers[rank];
        char *inbox = rank == ep->base.rank ? ep->inbox : ep->links[rank].mapped;
        peer->from = (void *)((char *)ep->inbox + rank * area_bytes(ep));
        peer->to =
            (void *)(inbox ? inbox + ep->base.rank * area_bytes(ep) : (char *)ep->outbox + outbox_offset);
        if (rank != ep->base.rank)
            peer->port = ferry_channel_port(ep->links[rank].channel);
        if (inbox)
            continue;
        peer->is_far = true;
        peer->inbox = ferry_region_ref(ep->inbox_region);
        peer->outbox = ferry_region_ref(ep->outbox_region);
        peer->outbox_offset = outbox_offset;
        outbox_offset += area_bytes(ep);
    }
}

static uint64_t deadline_of(const ferry_ep *ep)
{
    ferry_options settings;
    ferry_comm_options(ep->comm, &settings);
    return ferry_deadline(ferry_options_timeout_ns(&settings));
}

static int write_state(const ferry_ep *ep)
{
    struct ferry_stream *stream = NULL;
    struct ferry_ep_state *state = aligned_alloc(FERRY_EP_LINE, state_bytes(ep));
    if (!state)
        return ferry_fail_memory("expert parallelism");
    memset(state, 0, state_bytes(ep));
    describe_peers(ep, (struct ferry_ep_peer *)(state + 1));
    int status = ep->side == FERRY_SIDE_KERNEL ? ferry_stream_create(ep->gpu, &stream) : FERRY_OK;
    if (stream) {
        status = ferry_stream_fill(ep->gpu, stream, ep->base.state, state, state_bytes(ep), deadline_of(ep));
        ferry_stream_destroy(ep->gpu, stream);
    } else if (status == FERRY_OK) {
        memcpy(ep->base.state, state, state_bytes(ep));
    }
    free(state);
    return status;
}

/* After an error, what is left is freed with the communicator, and a stopped peer costs only one deadline. */
static int disconnect(ferry_ep *ep)
{
    int status = FERRY_OK;
    for (uint32_t rank = 0; ep->links && rank < ep->base.ranks; rank++)
        if (ep->links[rank].mapped)
            ferry_region_unmap(ep->inbox_region, (int)rank);
    for (uint32_t rank = 0; ep->links && rank < ep->base.ranks; rank++) {
        status = status == FERRY_OK ? ferry_channel_close(ep->links[rank].channel) : status;
        ep->links[rank] = (struct ferry_ep_link){NULL, NULL};
    }
    if (status == FERRY_OK)
        status = ferry_region_release(ep->outbox_region);
    if (status == FERRY_OK)
        status = ferry_region_release(ep->inbox_region);
    ferry_free(ep->outbox);
    ferry_free(ep->inbox);
    ep->inbox = ep->outbox = NULL;
    ep->inbox_region = ep->outbox_region = NULL;
    return status;
}

static int connect_peers(ferry_ep *ep)
{
    const size_t bytes = ep->base.ranks * area_bytes(ep);
    struct ferry_error error = {FERRY_OK, ""};
    int status = agree(ep->comm, ep, allocate(ep, bytes, &ep->inbox));
    if (status == FERRY_OK)
        status = ferry_region_share(ep->comm, ep->inbox, bytes, &ep->inbox_region);
    if (status == FERRY_OK) {
        status = open_links(ep);
        status = agree(ep->comm, ep, status == FERRY_OK ? write_state(ep) : status);
    }
    ferry_error_keep(&error, status);
    if (status != FERRY_OK)
        disconnect(ep);
    return ferry_error_raise(&error);
}

/* Allocates host memory that kernels reach, and so learns the communicator's context. */
static int allocate_report(ferry_comm *comm, struct ferry_ep_failure **report, int *gpu)
{
    void *pointer = NULL;
    const int status = ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(**report), &pointer);
    *report = pointer;
    *gpu = ferry_memory_pinned_through(pointer);
    return status;
}

static int check_options(const ferry_ep *ep, size_t scratch_bytes, const ferry_ep_options *options)
{
    const size_t least = ep->base.ranks * (sizeof(struct ferry_ep_area) + FERRY_EP_SLOTS * FERRY_EP_LINE);
    if (ep->base.ranks > FERRY_EP_MAX_RANKS)
        return ferry_fail(FERRY_ERR_LIMIT, "an ep has at most %d ranks, not %u", FERRY_EP_MAX_RANKS,
                          ep->base.ranks);
    if (options->blocks < 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "blocks is %d; allowed: 0 or more", options->blocks);
    if (options->timeout_ms < 0 && options->timeout_ms != FERRY_NONE)
        return ferry_fail(FERRY_ERR_ARGUMENT, "timeout_ms is %" PRId64 "; allowed: 0 or more, FERRY_NONE",
                          options->timeout_ms);
    if (scratch_bytes < least)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "scratch_bytes is %zu, which is too small; ask ferry_ep_scratch_bytes()",
                          scratch_bytes);
    return FERRY_OK;
}

static int prepare(ferry_ep *ep, size_t scratch_bytes, const ferry_ep_options *options)
{
    static const char *const names[FERRY_EP_KERNELS] = {"ferry_ep_send_tokens", "ferry_ep_send_results",
                                                        "ferry_ep_exchange", "ferry_ep_pack_tokens",
                                                        "ferry_ep_sum_results"};
    const int64_t longest_ms = (int64_t)1 << 40; /* so that twice the deadline does not overflow */
    struct ferry_ep_call *base = &ep->base;
    ferry_options settings;
    ferry_rank_info self;
    void *state = NULL;
    base->rank = (uint32_t)ferry_comm_rank(ep->comm);
    base->ranks = (uint32_t)ferry_comm_size(ep->comm);
    ferry_comm_options(ep->comm, &settings);
    ferry_rank_query(ep->comm, (int)base->rank, &self);
    int status = allocate_report(ep->comm, &base->report, &ep->gpu);
    ep->side = options->side;
    if (status == FERRY_OK)
        status = ferry_side_resolve(ep->gpu, "side", &ep->side);
    if (status == FERRY_OK)
        status = check_options(ep, scratch_bytes, options);
    if (status != FERRY_OK)
        return status;
    const int64_t timeout_ms = options->timeout_ms ? options->timeout_ms : settings.timeout_ms;
    base->timeout_ns =
        (uint64_t)(timeout_ms == FERRY_NONE ? longest_ms : MIN(timeout_ms, longest_ms)) * FERRY_MS;
    base->masks_failures = options->masks_failures != 0;
    base->slot_bytes = (scratch_bytes / base->ranks - sizeof(struct ferry_ep_area)) / FERRY_EP_SLOTS /
                       FERRY_EP_LINE * FERRY_EP_LINE;
    ep->ranks_on_node = self.local_size;
    const uint32_t processors = ep->side == FERRY_SIDE_HOST ? 1 : ferry_gpu_processors(ep->gpu);
    ep->blocks = options->blocks ? MIN((uint32_t)options->blocks, processors) : processors;
    /* Half an SM lets the next kernel start beside a block, but few blocks combine faster on whole ones. */
    ep->combine_threads = 3 * ep->blocks <= processors ? 2 * FERRY_EP_THREADS : FERRY_EP_THREADS;
    snprintf(ep->transport, sizeof(ep->transport), "%s", options->transport ? options->transport : "");
    ep->links = calloc(base->ranks, sizeof(*ep->links));
    status = ep->links ? allocate(ep, state_bytes(ep), &state) : ferry_fail_memory("expert parallelism");
    base->state = state;
    /* A load may wait for the GPU, so all come before the first call. */
    for (int i = 0; ep->side == FERRY_SIDE_KERNEL && i < FERRY_EP_KERNELS && status == FERRY_OK; i++)
        status = ferry_kernel_load(ep->gpu, ferry_ep_fatbin, names[i], &ep->kernels[i]);
    return status;
}

static void free_ep(ferry_ep *ep)
{
    ferry_free(ep->base.state);
    ferry_free(ep->base.report);
    free(ep->links);
    free(ep);
}

int ferry_ep_create_sized(ferry_comm *comm, size_t scratch_bytes, const ferry_ep_options *options,
                          size_t size, ferry_ep **ep)
{
    FERRY_RANGE(comm, "ferry_ep_create");
    struct ferry_error error = {FERRY_OK, ""};
    ferry_ep_options given;
    if (ep)
        *ep = NULL;
    if (!comm)
        return ferry_fail_null("comm");
    ferry_ep *made = ep ? calloc(1, sizeof(*made)) : NULL;
    if (!made)
        return agree(comm, NULL, ep ? ferry_fail_memory("expert parallelism") : ferry_fail_null("ep"));
    ferry_copy_sized(&given, sizeof(given), options, size);
    made->comm = comm;
    const int status = agree(comm, made, prepare(made, scratch_bytes, &given));
    ferry_error_keep(&error, status == FERRY_OK ? connect_peers(made) : status);
    if (error.status == FERRY_OK)
        *ep = made;
    else
        free_ep(made);
    return ferry_error_raise(&error);
}

static int check_caller(const ferry_ep *ep)
{
    return ferry_comm_status(ep->comm) == FERRY_ERR_ARGUMENT ? FERRY_ERR_ARGUMENT : ferry_thread_may_block();
}

/* A combine finds a bad index after its exchange, so the peers may be in their next call and not know. */
static void tell_peers(ferry_ep *ep)
{
    struct ferry_stream *stream = NULL;
    if (ferry_ep_status(ep) != FERRY_ERR_ARGUMENT ||
        (ep->side == FERRY_SIDE_KERNEL && ferry_stream_create(ep->gpu, &stream) != FERRY_OK))
        return;
    ferry_ep_barrier(ep, (ferry_cuda_stream)stream); /* on a failed ep, it waits for no rank */
    if (stream) {
        ferry_stream_wait(ep->gpu, stream, deadline_of(ep));
        ferry_stream_destroy(ep->gpu, stream);
    }
}

static int check_successor(const ferry_ep *ep, ferry_comm *comm)
{
    struct ferry_ep_failure *report = NULL;
    int gpu = FERRY_NONE;
    const int status = allocate_report(comm, &report, &gpu);
    ferry_free(report);
    if (status != FERRY_OK)
        return status;
    if (ferry_comm_rank(comm) != (int)ep->base.rank || ferry_comm_size(comm) != (int)ep->base.ranks)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank %u of %u is rank %d of %d in the new communicator",
                          ep->base.rank, ep->base.ranks, ferry_comm_rank(comm), ferry_comm_size(comm));
    return gpu == ep->gpu ? FERRY_OK
                          : ferry_fail(FERRY_ERR_ARGUMENT, "the new communicator has another GPU or context");
}

int ferry_ep_reconnect(ferry_ep *ep, ferry_comm *comm)
{
    FERRY_RANGE(comm, "ferry_ep_reconnect");
    if (!comm)
        return ferry_fail_null("comm");
    int status = ep ? check_caller(ep) : ferry_fail_null("ep");
    if (status == FERRY_OK)
        tell_peers(ep);
    status = agree(comm, ep, status == FERRY_OK ? check_successor(ep, comm) : status);
    if (status != FERRY_OK || !ep)
        return status;
    disconnect(ep); /* which fails if a rank is stopped, or has aborted */
    ep->comm = comm;
    ep->tickets[0] = ep->tickets[1] = 0;
    ep->has_error = false;
    ferry_store_sys(&ep->base.report->status, 0);
    return ferry_ep_keep_error(ep, connect_peers(ep));
}

int ferry_ep_destroy(ferry_ep *ep)
{
    struct ferry_error error = {FERRY_OK, ""};
    const int status = ep ? check_caller(ep) : FERRY_OK;
    if (!ep || status != FERRY_OK)
        return status;
    tell_peers(ep);
    ferry_error_keep(&error, disconnect(ep));
    free_ep(ep);
    return ferry_error_raise(&error);
}
