/*
 * The host side of a ferry_coll: set-up, planning and launch. algorithms/ has the code that the kernels run.
 * The folder communicates only through the public API.
 */
#ifndef FERRY_COLLECTIVE_COLL_H
#define FERRY_COLLECTIVE_COLL_H

#include <ferry/suspend.h>
#include <ferry/team_extension.h>

#include "base/rounding.h"
#include "base/status.h"
#include "base/thread.h"
#include "collective/algorithms/args.h"
#include "device/kernel.h"
#include "device/user_stream.h"

/* The kernels of one kind of call. Those that it never needs are NULL. */
struct ferry_kind_kernels {
    const struct ferry_kernel *one_shot, *rounds, *dense, *send_recv;
    const struct ferry_kernel *host; /* loaded only where the scratch memory is there */
};

/* These allreduces have kernels of their own. */
static inline bool ferry_is_plain_sum(const struct ferry_coll_args *args)
{
    return args->kind == FERRY_ALLREDUCE && args->reduction == FERRY_SUM && args->dev.islands == 1 &&
           args->type >= FERRY_F16 && args->type <= FERRY_F32;
}

struct ferry_coll_kernels {
    struct ferry_kind_kernels of_kind[FERRY_BARRIER + 1];
    struct ferry_kind_kernels of_plain_sum[FERRY_F32 + 1]; /* by type */
    const struct ferry_kernel *one_shot_rails, *fused, *send_recv, *crews, *list, *port_ops;
};

/* Added to a coll's first tag. The last is for messages, and for channels that only one end opens. */
enum ferry_coll_tag {
    FERRY_TAG_RAIL,
    FERRY_TAG_DATA,
    FERRY_TAG_CREDITS,
    FERRY_TAG_COLLECTIVE_DATA,
    FERRY_TAG_COLLECTIVE_CREDITS,
    FERRY_TAG_CONTROL,
    FERRY_TAGS_OF_A_COLL
};

struct ferry_island_coords {
    uint32_t island, member;
    uint32_t is_on_host; /* the island's scratch memory */
};

/* What connects this rank to other islands. */
struct ferry_coll_inter {
    char transport[32]; /* that was asked for */
    ferry_region *region;
    uint64_t buffer_bytes;
    char *tables; /* in the side's own memory: the inter-island p2p FIFOs, then the rails and their tables */
    uint64_t table_bytes;
    struct ferry_stream *stream; /* that fills those */
    ferry_channel **rails;       /* by block and island */
    /* Opened on first use: two at each ferry_inter_fifo_index(), and then those of the further data ports. */
    ferry_channel **fifos;
    struct ferry_area *rings; /* two at each such index, once it is open: for sends, and for receives */
    uint32_t connections;     /* to a peer, which take all NICs and proxy threads of any rank */
};

/* The rings of some FIFOs. ferry_layout_ring() finds one. */
struct ferry_ring_set {
    struct ferry_area usual, deep;
    uint32_t ranks;
};

struct ferry_p2p_layout {
    struct ferry_p2p_areas areas;
    struct ferry_ring_set in_island, between_islands;
    struct ferry_ring_set send_bufs; /* one for each of the latter's rings */
    uint32_t lengths;                /* the offset of their records' lengths */
};

/* A list of 2^n times the least size is kept until the coll ends, since a graph may name it. */
enum { FERRY_LIST_SIZES = 22 };

/* The order of calls on different streams, with `orders_streams`. */
struct ferry_coll_order {
    bool is_enabled, include_replays;
    uint64_t blocks;             /* launched so far, outside captures */
    uint64_t stream;             /* the id of the last call's stream, which may have been destroyed */
    uint64_t capture;            /* the id of the last capture that had a call, or 0 */
    struct CUevent_st *captured; /* recorded after that capture's last call */

    /* With `include_replays`, each call and replay since the first capture awaits and records this. */
    struct CUevent_st *latest;
    struct ferry_record_node latest_in_capture;
};

struct ferry_coll {
    ferry_comm *comm;
    ferry_options options;
    enum ferry_side side;
    int gpu; /* the number of the communicator's CUDA context, or FERRY_NONE */
    int ranks_on_node;
    uint32_t blocks;
    uint32_t rail_blocks; /* the first of those, which have rails */
    uint32_t gpu_ranks;   /* the most that share a GPU, and so its cache */
    uint32_t first_tag;
    struct ferry_coll_kernels kernels;

    struct ferry_island_coords *coords; /* by rank */
    int island_ranks[FERRY_MAX_ISLAND];
    uint32_t largest_island, host_islands;
    ferry_team *scratch;
    struct ferry_area dense;     /* for dense packets; empty where no call uses them */
    uint64_t scratch_bufs_bytes; /* with those parts, which together are that team's extension */
    uint64_t island_bytes;       /* that the whole team takes on a GPU */
    bool has_scratch_bufs;
    uint64_t local_bytes; /* at the start of the scratch memory, in which all of `dev.local`'s words lie */
    void *local;          /* if that is apart from the scratch memory */

    struct ferry_dev_comm dev;
    struct ferry_p2p_layout p2p[FERRY_PURPOSES];
    void *lists[FERRY_LIST_SIZES]; /* of the transfers that do not fit in a kernel's arguments */
    uint16_t list_stamp;
    struct ferry_coll_inter inter;
    struct ferry_coll_order order;
    bool holds_streams;
    bool caller_waits;               /* for the call that is being queued, and so gets its status */
    struct ferry_error launch_error; /* why a call could not be queued whole */
    bool has_launch_error, has_set_flags;
    bool has_awaited_exit; /* the notice of which rank has exited */
};

static inline bool ferry_coll_is_on_gpu(const ferry_coll *coll)
{
    return coll->side == FERRY_SIDE_KERNEL;
}

/* If `least` is above `most`, the result is `most`. */
static inline uint64_t ferry_clamp(uint64_t value, uint64_t least, uint64_t most)
{
    value = value < least ? least : value;
    return value > most ? most : value;
}

static inline uint64_t ferry_hash_mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd1342543de82ef95;
    return hash ^ hash >> 29;
}

static inline size_t ferry_inter_fifo_index(const ferry_coll *coll, enum ferry_purpose purpose, int peer)
{
    return (size_t)purpose * coll->dev.size + (size_t)peer;
}

/* ---- kernels.c ---- */

int ferry_coll_load_kernels(int gpu, struct ferry_coll_kernels *kernels);
int ferry_coll_load_host_kernels(int gpu, struct ferry_coll_kernels *kernels);

/* ---- agree.c. Both are collective. ---- */

/* An allgather that fails on all ranks if `status` is a failure on one. */
int ferry_coll_agree(ferry_comm *comm, int status, const void *mine, void *all, size_t bytes);

/* Also finds out whether `*holds` is true on every rank. */
int ferry_coll_agree_on_flag(ferry_comm *comm, int status, bool *holds);

/* ---- islands.c ---- */

/* Collective: makes the scratch team, and numbers the islands and their members. */
int ferry_islands_form(ferry_coll *coll);

/* Before a launch that may use the scratch buffers. The first call allocates them, on all members. */
int ferry_island_take_scratch_bufs(ferry_coll *coll);

/* The options of a team of this rank's island. */
ferry_team_options ferry_island_team(const ferry_coll *coll, const void *pointer);

/* Searches for the rank with those coordinates. */
int ferry_island_rank(const ferry_coll *coll, uint32_t island, uint32_t member);

/* ---- through_host.c ---- */

/* Whether this rank would rather not map the memory of the first `members` of `island_ranks`, on its node. */
bool ferry_island_avoids_peer_access(const ferry_coll *coll, uint32_t members);

/* Sets `dev.local`, once there is a scratch team. */
int ferry_island_place_local(ferry_coll *coll);

/* ---- layout.c ---- */

/* Both fill in areas of the coll, and return their total size. */
uint64_t ferry_layout_scratch(ferry_coll *coll, uint32_t members);
uint64_t ferry_layout_inter(ferry_coll *coll, uint64_t most_island_bytes);

/* The ring at `receiver` for what another of the set's ranks sends. */
struct ferry_area ferry_layout_ring(const struct ferry_ring_set *set, uint32_t sender, uint32_t receiver);

/* The same between islands, where a rank has none for its own island. It takes a pass over all ranks. */
struct ferry_area ferry_layout_inter_ring(const ferry_coll *coll, const struct ferry_ring_set *set,
                                          uint32_t sender, uint32_t receiver);

/* With several islands, the longest record that every rank's rings for collectives take. */
uint32_t ferry_layout_least_record(const ferry_coll *coll);

/* ---- inter_island.c ---- */

/* The size of the tables of a rank that has a rail. */
uint64_t ferry_inter_table_bytes(const ferry_coll *coll);

/* Collective: opens the rails, and makes the inter-island buffer. */
int ferry_inter_open(ferry_coll *coll);

/* Does nothing if the FIFO is open. It still opens if the peer has gone and left data in it. */
int ferry_inter_open_fifo(ferry_coll *coll, enum ferry_purpose purpose, int peer);

/* Sets the abort flag of a rank on another island, from the host. */
int ferry_inter_abort(const ferry_coll *coll, int peer, uint64_t abort_flag);

/* Both accept a coll that is only partly built. The first may be repeated. */
int ferry_inter_close(ferry_coll *coll);
void ferry_inter_free(ferry_coll *coll);

/* ---- failure.c ---- */

/* Refuses NULL, a handler and a forked child, before a call touches the coll. */
int ferry_coll_check_caller(const ferry_coll *coll);

/* As ferry_coll_check(), but a coll that survives exits ignores an exit that has failed no call. */
int ferry_coll_check_calls(ferry_coll *coll);

/* The same for a call that needs only its peers. An exit stops it only once a call has held its stream. */
int ferry_coll_check_p2p(ferry_coll *coll);

/* Takes the status of a launch. A failure fails the coll, since the peers may have begun the call. */
int ferry_coll_launched(ferry_coll *coll, int status);

/* Sets the abort flags of the ranks that would not notice this rank's failure. It acts only once. */
void ferry_coll_abort_all(ferry_coll *coll);

/* ---- ordering.c ---- */

/* `args` is the first field of the kernel's arguments. */
int ferry_ordered_launch(ferry_coll *coll, const struct ferry_kernel *kernel, uint32_t blocks,
                         uint32_t threads, ferry_cuda_stream stream, struct ferry_dev_comm *args);

/* ---- compare.c ---- */

/* Says how the two calls differ. */
int ferry_calls_differ(int peer, struct ferry_signature theirs, int rank, struct ferry_signature ours);

/* Collective: refuses a call on all ranks if it differs between them, or `status` is a failure on one. */
int ferry_coll_compare(ferry_coll *coll, int status, struct ferry_signature signature);

/* ---- exchange.c ---- */

/* The transfers have been checked and pinned. They match only those of the same `purpose`. */
int ferry_exchange_launch(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                          enum ferry_purpose purpose, const struct ferry_kernel *kernel,
                          ferry_cuda_stream stream);

/* ---- by_p2p.c ---- */

/* An all-to-all, a gather or a scatter among several islands. */
int ferry_copy_by_p2p(ferry_coll *coll, const ferry_collective *call, ferry_cuda_stream stream);

/* ---- plan/plan.c ---- */

struct ferry_call_span {
    const char *data;
    uint64_t bytes;
};

struct ferry_plan {
    struct ferry_coll_args args;
    enum ferry_algorithm algorithm;
    uint32_t blocks, threads;
    bool goes_through_host, by_host_packets;
    /* With either, the kernel only compares headers, and the data moves after it. */
    bool copies_by_p2p, goes_by_roots;
    struct ferry_call_span input, output; /* no bytes if they need no pinning */
};

int ferry_plan_make(const ferry_coll *coll, const ferry_collective *call, struct ferry_plan *plan);

/* Plans the one shot in which fused calls of `bytes` together run as one. */
void ferry_plan_fused(const ferry_coll *coll, uint64_t bytes, uint32_t most_blocks, struct ferry_plan *plan);

/* ---- pins.c ---- */

/* The pins that a call holds. All zeros is none. */
struct ferry_pins {
    struct ferry_pin **held;
    size_t count;
};

/* Before the first pin it waits for the stream's earlier work. If that takes too long, the coll fails. */
int ferry_pins_take(ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes,
                    ferry_cuda_stream stream);

/* After the launch, or a failure. If there are pins it waits for the stream. Returns the call's status. */
int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status);

#endif
