/* A ferry_coll. This folder communicates only through the public API. */
#ifndef FERRY_COLLECTIVE_COLL_H
#define FERRY_COLLECTIVE_COLL_H

#include "base/rounding.h"
#include "base/status.h"
#include "collective/job.h"
#include "device/kernel.h"
#include "device/user_stream.h"

/* The kernel for any call, and those for sums of f16, bf16 and f32 within an island. */
enum { FERRY_KERNEL_FORMS = 4 };

/* Added to a coll's first tag. The last is for messages, and for channels whose other end is never opened. */
enum ferry_coll_tag {
    FERRY_TAG_RAIL,
    FERRY_TAG_DATA,
    FERRY_TAG_CREDITS,
    FERRY_TAG_ASIDE,
    FERRY_TAGS_OF_A_COLL
};

struct ferry_coll_home {
    uint32_t island, member;
};

/* All that leads to other islands. */
struct ferry_coll_links {
    char transport[32]; /* that was asked for */
    ferry_region *region;
    uint64_t far_bytes;
    char *tables; /* in the side's own memory: the far pipes, and then the rails */
    uint64_t table_bytes;
    struct ferry_stream *stream; /* that fills those */
    ferry_channel **rails;       /* by block and island */
    ferry_channel **pipes;       /* two for each rank, opened on first use */
};

/* With `orders_streams`. */
struct ferry_coll_turns {
    bool are_taken, include_replays;
    uint64_t blocks;             /* launched so far, outside captures */
    uint64_t stream;             /* the number of the last one's, which may have been destroyed */
    uint64_t capture;            /* the last that had a call, or 0 */
    struct CUevent_st *captured; /* behind its last call, whose stream may have been destroyed too */

    /* If replays take turns: from the first capture on, every call and replay waits for this and records it.
     */
    struct CUevent_st *latest;
    struct ferry_captured_mark latest_in_capture;
};

struct ferry_coll {
    ferry_comm *comm;
    ferry_options options;
    enum ferry_side side;
    int gpu; /* the number of the communicator's CUDA context, or FERRY_NONE */
    uint32_t blocks;
    uint32_t gpu_ranks; /* the most that share a GPU, and so its cache */
    uint32_t first_tag;
    const struct ferry_kernel *one_shot[FERRY_KERNEL_FORMS], *rounds[FERRY_KERNEL_FORMS], *exchange,
        *one_shot_copy;

    struct ferry_coll_home *homes; /* by rank */
    int island_ranks[FERRY_MAX_ISLAND];
    uint32_t largest_island;
    ferry_team *scratch;

    struct ferry_coll_ground ground;
    struct ferry_coll_links links;
    struct ferry_coll_turns turns;
    bool holds_streams;
    bool caller_waits;           /* for the call that is being queued, and so gets its status */
    struct ferry_error unqueued; /* why a call could not be queued whole */
    bool has_unqueued, has_warned;
    bool has_awaited_news; /* of which rank was lost */
};

static inline bool ferry_coll_is_on_gpu(const ferry_coll *coll)
{
    return coll->side == FERRY_SIDE_KERNEL;
}

/* `most` wins. */
static inline uint64_t ferry_clamp(uint64_t value, uint64_t least, uint64_t most)
{
    value = value < least ? least : value;
    return value > most ? most : value;
}

/* ---- agree.c. Both are collective. ---- */

/* An allgather that fails on all ranks if `status` is a failure on one. */
int ferry_coll_agree(ferry_comm *comm, int status, const void *mine, void *all, size_t bytes);

/* Also finds out whether `*holds` is true on every rank. */
int ferry_coll_agree_on_flag(ferry_comm *comm, int status, bool *holds);

/* ---- islands.c ---- */

/* Collective: makes the scratch team, and fills in the homes and the ground's numbers. */
int ferry_islands_form(ferry_coll *coll);

/* The options of a team of this rank's island. */
ferry_team_options ferry_island_team(const ferry_coll *coll, const void *pointer);

/* The rank with that home. It takes a search. */
int ferry_island_rank(const ferry_coll *coll, uint32_t island, uint32_t member);

/* ---- layout.c. Both fill in areas of the ground, and return the bytes that those take. ---- */

uint64_t ferry_layout_scratch(ferry_coll *coll, uint32_t members);
uint64_t ferry_layout_far(ferry_coll *coll);

/* ---- links.c ---- */

/* Collective: makes the rails and the far memory. */
int ferry_links_open(ferry_coll *coll);

/* Does nothing if it is open. If the peer has gone, it still opens if that has left data in it. */
int ferry_links_open_pipe(ferry_coll *coll, int peer);

/* Raises the far alarm of a rank on another island, from the host. */
int ferry_links_warn(const ferry_coll *coll, int peer, uint64_t alarm);

/* Both in any state of construction. The first may be repeated. */
int ferry_links_close(ferry_coll *coll);
void ferry_links_free(ferry_coll *coll);

/* ---- failure.c ---- */

/* As ferry_coll_check(), but in a coll that survives exits, one that has failed no call does not count. */
int ferry_coll_check_calls(ferry_coll *coll);

/* For the status of queueing a call. After a failure the peers may have begun it, so the coll fails. */
int ferry_coll_note_launch(ferry_coll *coll, int status);

/* Tells all ranks of a failure that they may not meet by themselves. Does nothing a second time. */
void ferry_coll_warn_all(ferry_coll *coll);

/* ---- turns.c ---- */

/* `job` is the start of the kernel's parameter. */
int ferry_turns_launch(ferry_coll *coll, const struct ferry_kernel *kernel, uint32_t blocks, uint32_t threads,
                       ferry_cuda_stream stream, struct ferry_coll_ground *job);

/* ---- compare.c ---- */

/* Says how the two calls differ. */
int ferry_calls_differ(int peer, struct ferry_signature theirs, int rank, struct ferry_signature ours);

/* Collective, and a vote: refuses a call that is not the same on all ranks. */
int ferry_coll_compare(ferry_coll *coll, int status, struct ferry_signature signature);

/* ---- exchange.c ---- */

/* The transfers have been checked, and are in reach. They match only those of the same `purpose`. */
int ferry_exchange_launch(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                          enum ferry_purpose purpose, ferry_cuda_stream stream);

/* ---- by_pipes.c ---- */

/* A collective that only copies, among several islands. */
int ferry_copy_by_pipes(ferry_coll *coll, const ferry_collective *call, ferry_cuda_stream stream);

#endif
