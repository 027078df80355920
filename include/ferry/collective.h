/*
 * Collectives on data, and sends and receives, much like NCCL's. They run on a ferry_coll, which runs one
 * call at a time. So put its calls on one stream, order them yourself, or set the option `orders_streams`.
 * All ranks must make the same calls in the same order, apart from sends and receives. Counts are in
 * elements, and pointers may have any alignment. docs/collectives.md describes the algorithms.
 *
 * On a GPU, a call returns once it is queued, and can be captured in a graph. If it fails when it runs, the
 * stream goes on, later calls fail too, and ferry_coll_status() says why. With FERRY_SIDE_HOST the calling
 * thread does the work, and `stream` is ignored.
 *
 * An island is a set of ranks that map each other's memory, such as an NVLink domain. Data moves between
 * islands over port channels.
 */
#ifndef FERRY_COLLECTIVE_H
#define FERRY_COLLECTIVE_H

#include "stream.h"
#include "team.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A collective context, or "coll": the scratch memory and the channels that collectives need. */
typedef struct ferry_coll ferry_coll;

/* Returns a type's name as `ferry-bench` spells it, such as "bf16", or NULL after the last type. */
const char *ferry_datatype_name(enum ferry_datatype type);

/* Returns a reduction's name as `ferry-bench` spells it, such as "sum", or NULL after the last reduction. */
const char *ferry_reduction_name(enum ferry_reduction reduction);

/* Returns an algorithm's name as the settings spell it, such as "two-shot", or NULL after the last one. */
const char *ferry_algorithm_name(enum ferry_algorithm algorithm);

/* Returns the size of one element, or 0 after the last type. */
size_t ferry_datatype_bytes(enum ferry_datatype type);

/* ---- Collective contexts ---- */

/* A call that fails when it runs fails its coll for good, with one of the coll errors. */

/*
 * Coll errors:
 *   FERRY_ERR_MISMATCH if ranks differ in the collective, count, type, reduction, root or algorithm, or a
 *     send and its receive differ in size;
 *   FERRY_ERR_TIMEOUT if a rank has not done its part by the deadline;
 *   FERRY_ERR_PEER_GONE if a rank has exited or aborted;
 *   FERRY_ERR_ABORTED if this rank has aborted;
 *   FERRY_ERR_REMOTE if a call has failed on another rank;
 *   FERRY_ERR_ARGUMENT if two calls ran at once, or a stream belonged to another CUDA context;
 *   the resource errors, if a kernel could not be launched;
 *   the open errors or the channel errors, from a channel between islands.
 */

/*
 * Flags that make a coll behave as NCCL does. `libferry-nccl.so` sets all three, and docs/collectives.md
 * describes them.
 */
enum ferry_coll_flag {
    FERRY_COLL_ORDERS_REPLAYS = 1, /* as `orders_streams`, and replays of graphs are ordered too */
    FERRY_COLL_HOLDS_STREAMS = 2, /* a failed call holds its stream until this rank aborts, or the deadline */
    FERRY_COLL_SURVIVES_EXITS = 4, /* a rank's exit or abort fails only the calls that need that rank */
};

/* The options of a coll. A zeroed struct has the defaults. The communicator's settings decide the rest. */
typedef struct ferry_coll_options {
    enum ferry_side side;  /* who does the work; the same on all ranks */
    int orders_streams;    /* each call waits for the one before, on any stream, except for graph replays */
    const char *transport; /* of the port channels between islands; NULL for the communicator's setting */
    uint64_t flags;        /* a sum of ferry_coll_flag */
} ferry_coll_options;

/*
 * Collective. Creates a coll. If the call fails on one rank, it fails on all. NULL `options` are the
 * defaults.
 * Errors: the agreement errors; the team creation errors, from the scratch memory; the open errors, from the
 * channels between islands; FERRY_ERR_ARGUMENT for an unknown side or flag; FERRY_ERR_MISMATCH if the ranks'
 * sides differ.
 */
int ferry_coll_create_sized(ferry_comm *comm, const ferry_coll_options *options, size_t size,
                            ferry_coll **coll);
#define ferry_coll_create(comm, options, coll) \
    ferry_coll_create_sized(comm, options, sizeof(ferry_coll_options), coll)

/*
 * Destroys a coll. Call it once the coll's calls have finished, and before you destroy the communicator. It
 * waits for the other ranks of the island to call it too. NULL is allowed.
 *
 * After FERRY_ERR_TIMEOUT or a usage error the coll still exists, and the call can be made again. Any other
 * result has freed the coll, including FERRY_ERR_PEER_GONE after a peer's abort.
 * Errors: the teardown errors; FERRY_ERR_TIMEOUT if a rank of the island has not called it by the deadline;
 * FERRY_ERR_ABORTED in place of any timeout, once this rank has aborted.
 */
int ferry_coll_destroy(ferry_coll *coll);

/*
 * Returns FERRY_OK if none of the calls that have run so far has failed. It does not wait for those that are
 * queued.
 * Errors: the coll errors; FERRY_ERR_ARGUMENT if `coll` is NULL.
 */
int ferry_coll_status(ferry_coll *coll);

/*
 * Works as ferry_coll_status(), but also fails if the next collective would, because a rank has exited or
 * aborted. Any thread may call it.
 * Errors: the coll errors; FERRY_ERR_ARGUMENT if `coll` is NULL, or the caller is a forked child.
 */
int ferry_coll_check(ferry_coll *coll);

/*
 * Waits until the calls so far have run, apart from those in graphs. It does not say whether they succeeded,
 * so ask ferry_coll_status() afterwards.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if `coll` has neither `orders_streams` nor
 * FERRY_COLL_ORDERS_REPLAYS; the resource errors.
 */
int ferry_coll_wait(ferry_coll *coll);

/*
 * Works as ferry_coll_wait(), for the calls in graphs that have been launched. Without
 * FERRY_COLL_ORDERS_REPLAYS, Ferry cannot tell where a graph runs. So once a call has been captured, this
 * waits for all of the process's work on the GPU, with no deadline, and no stream there may be capturing.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if `coll` has neither `orders_streams` nor
 * FERRY_COLL_ORDERS_REPLAYS; the resource errors.
 */
int ferry_coll_wait_replays(ferry_coll *coll);

/* The description of a coll. */
typedef struct ferry_coll_info {
    int islands;     /* how many there are */
    int island_size; /* the ranks in this rank's island */
    int blocks;      /* the most thread blocks that a call takes */
    int has_multicast;
    uint64_t scratch_bytes; /* the most that this rank takes, on the GPU and the host */
    char transport[32];     /* between islands; empty if there is one */
    char reason[400];       /* why there is no multicast */
    int host_islands;       /* how many islands exchange through host memory, for lack of peer access */
} ferry_coll_info;

/*
 * Describes the coll.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL.
 */
int ferry_coll_query_sized(const ferry_coll *coll, ferry_coll_info *info, size_t size);
#define ferry_coll_query(coll, info) ferry_coll_query_sized(coll, info, sizeof(ferry_coll_info))

/*
 * Returns the number of the island that `rank` is in, from 0.
 * Errors: FERRY_ERR_ARGUMENT if `coll` is NULL, or there is no such rank.
 */
int ferry_coll_island(const ferry_coll *coll, int rank);

/*
 * Collective. Registers a buffer for collectives, by making a team of this rank's island from it. With a NULL
 * `pointer`, the team allocates a new buffer. ferry_team_destroy() undoes the call.
 *
 * Most collectives skip the copy through scratch memory if the island's ranks pass the same offsets in such a
 * buffer, aligned to 16 bytes. A team of the same ranks from ferry_team_create() serves as well.
 * Errors: the team creation errors; the agreement errors.
 */
int ferry_coll_register(ferry_coll *coll, void *pointer, size_t bytes, ferry_team **team);

/* ---- Collectives ---- */

/*
 * Input and output must not overlap, except in place as each call describes it. A call that is refused for
 * one of the first three reasons below changes nothing.
 */

/*
 * Collective call errors:
 *   FERRY_ERR_ARGUMENT if a required pointer is NULL, the type, reduction or root is not allowed, the buffers
 *     overlap, the coll's side cannot reach one, or the caller is a forked child or a handler;
 *   FERRY_ERR_LIMIT if a buffer exceeds 64 TiB;
 *   FERRY_ERR_UNSUPPORTED if a forced algorithm cannot run, or a call on pageable memory is being captured;
 *   the coll errors, from an earlier call, or from this one if it runs on the host or on pageable memory;
 *   the agreement errors with FERRY_CHECK_CALLS, and then FERRY_ERR_MISMATCH for a call that differs among
 *     the ranks.
 */

/*
 * Reduces all ranks' `input` into every rank's `output`. Every rank gets the same bits. The call is in place
 * if `input` is `output`.
 * Errors: the collective call errors.
 */
int ferry_coll_allreduce(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, enum ferry_reduction reduction, ferry_cuda_stream stream);

/*
 * Reduces all ranks' `input` into the root's `output`. The other ranks' `output` is not used. The call is in
 * place if `input` is `output`.
 * Errors: the collective call errors.
 */
int ferry_coll_reduce(ferry_coll *coll, const void *input, void *output, size_t count,
                      enum ferry_datatype type, enum ferry_reduction reduction, int root,
                      ferry_cuda_stream stream);

/*
 * Reduces all ranks' `input`, which has `count` elements for each rank, and gives each rank its part in
 * `output`. The call is in place if `output` is this rank's part of `input`.
 * Errors: the collective call errors.
 */
int ferry_coll_reduce_scatter(ferry_coll *coll, const void *input, void *output, size_t count,
                              enum ferry_datatype type, enum ferry_reduction reduction,
                              ferry_cuda_stream stream);

/*
 * Copies the root's `input` to every rank's `output`. The other ranks' `input` is not used. The call is in
 * place if the root's `input` is its `output`.
 * Errors: the collective call errors.
 */
int ferry_coll_broadcast(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, int root, ferry_cuda_stream stream);

/*
 * Gathers `count` elements from each rank into every rank's `output`, in rank order. The call is in place if
 * `input` is this rank's part of `output`.
 * Errors: the collective call errors.
 */
int ferry_coll_allgather(ferry_coll *coll, const void *input, void *output, size_t count,
                         enum ferry_datatype type, ferry_cuda_stream stream);

/*
 * Sends part r of `input` to rank r, and receives part r of `output` from it. Each part has `count` elements.
 * The call is in place if `input` is `output`, which must be so on all ranks or on none.
 * Errors: the collective call errors.
 */
int ferry_coll_alltoall(ferry_coll *coll, const void *input, void *output, size_t count,
                        enum ferry_datatype type, ferry_cuda_stream stream);

/*
 * Gathers `count` elements from each rank into the root's `output`, in rank order. The other ranks' `output`
 * is not used. The call is in place if the root's `input` is its own part of `output`.
 * Errors: the collective call errors.
 */
int ferry_coll_gather(ferry_coll *coll, const void *input, void *output, size_t count,
                      enum ferry_datatype type, int root, ferry_cuda_stream stream);

/*
 * Gives each rank its `count` elements of the root's `input`. The other ranks' `input` is not used. The call
 * is in place if the root's `output` is its own part of `input`.
 * Errors: the collective call errors.
 */
int ferry_coll_scatter(ferry_coll *coll, const void *input, void *output, size_t count,
                       enum ferry_datatype type, int root, ferry_cuda_stream stream);

/*
 * Holds up the stream's later work until every rank's earlier work on its stream is done.
 * Errors: the collective call errors.
 */
int ferry_coll_barrier(ferry_coll *coll, ferry_cuda_stream stream);

/* ---- Collectives with all their options ---- */

/* Which collective a ferry_collective describes. */
enum ferry_collective_kind {
    FERRY_ALLREDUCE,
    FERRY_REDUCE,
    FERRY_REDUCE_SCATTER,
    FERRY_BROADCAST,
    FERRY_ALLGATHER,
    FERRY_ALLTOALL,
    FERRY_GATHER,
    FERRY_SCATTER,
    FERRY_BARRIER,
};

/* Returns a collective's name, such as "allreduce", or NULL after the last kind. */
const char *ferry_collective_name(enum ferry_collective_kind kind);

/*
 * The description of one collective call. Fields that its kind does not use are ignored.
 *
 * `factor` points to this rank's factor of a FERRY_PREMULTIPLIED_SUM, which is one element. The call reads it
 * at once from host memory. With `factor_on_stream`, the kernel reads it when it runs, so it must be in
 * memory that the kernel reaches.
 */
typedef struct ferry_collective {
    enum ferry_collective_kind kind;
    enum ferry_datatype type;
    enum ferry_reduction reduction;
    int root;
    const void *input;
    void *output;
    size_t count;
    const void *factor;
    int factor_on_stream;
    enum ferry_algorithm algorithm; /* of an allreduce; auto leaves it to FERRY_ALGORITHM */
    int blocks;                     /* the most thread blocks to take; 0 for FERRY_COLL_BLOCKS */
    int reproducible;               /* turns FERRY_REPRODUCIBLE on for this call */
} ferry_collective;

/*
 * Makes the collective call that `call` describes.
 * Errors: the collective call errors; FERRY_ERR_ARGUMENT if the kind or the algorithm is unknown, `blocks` is
 * negative, or a pre-multiplied sum has no factor.
 */
int ferry_coll_run_sized(ferry_coll *coll, const ferry_collective *call, size_t size,
                         ferry_cuda_stream stream);
#define ferry_coll_run(coll, call, stream) ferry_coll_run_sized(coll, call, sizeof(ferry_collective), stream)

/*
 * Makes `count` collective calls in their order, as ferry_coll_run() would, with the same results. Within one
 * island, small allreduces that follow each other are fused into one launch. The ranks do not have to group
 * their calls alike, but they gain most if they do.
 *
 * If ferry_coll_explain() would refuse one of the calls, none is made. After any other error, the calls
 * before the one that failed have been made.
 * Errors: the collective call errors; FERRY_ERR_ARGUMENT if
 * `calls` is NULL, a kind or an algorithm is unknown, `blocks` is negative, or a pre-multiplied sum has no
 * factor.
 */
int ferry_coll_run_group_sized(ferry_coll *coll, const ferry_collective *calls, size_t size, size_t count,
                               ferry_cuda_stream stream);
#define ferry_coll_run_group(coll, calls, count, stream) \
    ferry_coll_run_group_sized(coll, calls, sizeof(ferry_collective), count, stream)

/* How a collective call would run. */
typedef struct ferry_coll_plan {
    enum ferry_algorithm algorithm; /* never auto */
    int blocks;
    int skips_scratch; /* provided that the other ranks pass the same offsets in their teams */
} ferry_coll_plan;

/*
 * Says how ferry_coll_run() would run `call`, or why it would refuse the arguments. It runs nothing, and is
 * not collective.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, a field is not allowed, or the buffers overlap;
 * FERRY_ERR_LIMIT if a buffer exceeds 64 TiB; FERRY_ERR_UNSUPPORTED if a forced algorithm cannot run.
 */
int ferry_coll_explain_sized(ferry_coll *coll, const ferry_collective *call, size_t call_size,
                             ferry_coll_plan *plan, size_t plan_size);
#define ferry_coll_explain(coll, call, plan) \
    ferry_coll_explain_sized(coll, call, sizeof(ferry_collective), plan, sizeof(ferry_coll_plan))

/* ---- Sends and receives ---- */

/*
 * A rank's nth send to a peer matches that peer's nth receive from it, which must have the same size. A send
 * completes without its receive if its data fits in the receiver's buffer, whose size docs/collectives.md
 * gives. Otherwise it holds up its stream until the receive has started.
 */

/*
 * Transfer errors:
 *   FERRY_ERR_ARGUMENT if a required pointer is NULL, there is no such peer, the coll's side cannot reach the
 *     data, a transfer with this rank itself lacks its other end, or the caller is a forked child or a
 *     handler;
 *   FERRY_ERR_LIMIT if a transfer exceeds 64 TiB;
 *   FERRY_ERR_UNSUPPORTED if a call on pageable memory is being captured;
 *   the coll errors, from an earlier call, or from this one if it opens a channel, or runs on the host or on
 *     pageable memory.
 */

/*
 * Sends `bytes` at `input` to `peer`.
 * Errors: the transfer errors.
 */
int ferry_coll_send(ferry_coll *coll, int peer, const void *input, size_t bytes, ferry_cuda_stream stream);

/*
 * Receives `bytes` from `peer` into `output`.
 * Errors: the transfer errors.
 */
int ferry_coll_recv(ferry_coll *coll, int peer, void *output, size_t bytes, ferry_cuda_stream stream);

/* One send or receive in a group. */
typedef struct ferry_transfer {
    int peer;     /* may be this rank, if the group has both ends */
    int receives; /* 0 for a send */
    void *data;
    size_t bytes;
} ferry_transfer;

/* How many peers one thread block serves at a time in a group. A peer counts once for each direction. */
#define FERRY_TRANSFERS_AT_ONCE 128

/*
 * Runs a group of `count` sends and receives that make progress together, as those in an NCCL group do. They
 * may be any number. On a GPU, a group with more peers than its blocks can serve at a time runs in parts.
 * Their order cannot deadlock, as long as each peer has the other ends in one group too.
 * Errors: the transfer
 * errors.
 */
int ferry_coll_exchange(ferry_coll *coll, const ferry_transfer *transfers, size_t count,
                        ferry_cuda_stream stream);

/* ---- Puts, signals and waits ---- */

/* A wait if `signals` is not 0. Otherwise a put with a signal, or with no `bytes` only the signal. */
typedef struct ferry_port_op {
    const ferry_channel *channel; /* a port channel whose poster and waiter are the coll's side */
    int peer;                     /* the rank that the channel leads to */
    uint32_t signals;             /* to wait for and consume */
    ferry_ref to, from;
    uint64_t to_offset, from_offset, bytes;
} ferry_port_op;

/*
 * Makes `count` operations on your own port channels, in order, as one call of the coll. They therefore keep
 * their place among the coll's other calls, and they fail the coll as a send or a receive would. A put has
 * arrived before any later wait, and before the stream's later work.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if there is no such peer; FERRY_ERR_PORT for any other kind of
 * channel; the coll errors, from an earlier call, or from this one if it runs on the host.
 */
int ferry_coll_run_port_ops(ferry_coll *coll, const ferry_port_op *ops, size_t count,
                            ferry_cuda_stream stream);

#ifdef __cplusplus
}
#endif

#endif
