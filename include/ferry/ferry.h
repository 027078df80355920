/*
 * The host API: settings, communicators, memory, channels and custom triggers. It needs no vendor header.
 * Kernels use <ferry/device.h>, and streams <ferry/stream.h>. Teams are in <ferry/team.h>, collectives on
 * data in <ferry/collective.h>, and counters, traces and the hang report in <ferry/observe.h>.
 *
 * A rank registers memory as regions, and opens channels to its peers. On a port channel, a kernel or a CPU
 * thread posts small requests, called triggers, to a FIFO. The proxy, which is one or more CPU threads of the
 * rank, takes them from there and has a transport move the data. Short work to a peer whose memory is mapped
 * takes no trigger, because the posting threads do it themselves. On a memory channel, the threads always
 * load and store the peer's memory themselves.
 *
 * Any thread may make any call. All ranks must make the calls that are marked "collective", in the same
 * order, and one at a time on a communicator. "The deadline" of a call passes when the call has waited for
 * FERRY_TIMEOUT_MS.
 *
 * A struct that may grow in a later version is passed with its size, to a function whose name ends in
 * `_sized`. In C and C++, call the macro without that suffix, which fills in the size.
 */
#ifndef FERRY_H
#define FERRY_H

#include <stddef.h>

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A communicator: one rank's handle on a group of ranks, with its proxy and its control sockets. */
typedef struct ferry_comm ferry_comm;

/* Registered memory that transfers can read and write. A shared region has a part on every rank. */
typedef struct ferry_region ferry_region;

/* This rank's end of a port channel, a memory channel or a team's channel. */
typedef struct ferry_channel ferry_channel;

/* Returns the library's version, as "major.minor.patch". */
const char *ferry_version(void);

/* ---- Errors ---- */

/*
 * A call that fails returns a negative ferry_status, and ferry_last_error() then gives the reason. Each call
 * lists its statuses under "Errors". Families of calls share most of them, so a list may name a set of
 * errors, such as the five below, in place of its members.
 */

/*
 * Usage errors:
 *   FERRY_ERR_ARGUMENT if a required pointer is NULL, if a forked child passes an object of its parent's, or
 *     if a custom trigger's handler makes a call that may block.
 */

/*
 * Communicator errors:
 *   the usage errors;
 *   FERRY_ERR_ABORTED if this rank has aborted the communicator;
 *   FERRY_ERR_CUDA if the communicator's CUDA context has been reset or destroyed.
 */

/*
 * Resource errors:
 *   FERRY_ERR_MEMORY if host or GPU memory runs out;
 *   FERRY_ERR_SYSTEM if a system call or a network library fails;
 *   FERRY_ERR_CUDA if a call of the CUDA driver fails, or FERRY_ERR_UNSUPPORTED if the driver lacks or
 *     forbids the feature.
 */

/*
 * Peer errors:
 *   FERRY_ERR_TIMEOUT if a peer has not done its part by the deadline;
 *   FERRY_ERR_PEER_GONE if a peer has exited, has aborted or destroyed its communicator, or has dropped this
 *     rank;
 *   FERRY_ERR_ABORTED if this rank aborts during the call;
 *   FERRY_ERR_REMOTE if the peer's part of the work fails;
 *   FERRY_ERR_DENIED if a peer has another secret, protocol version or job size, or sends a malformed
 *     message;
 *   the resource errors, on this rank or on the peer.
 */

/*
 * Teardown errors:
 *   the usage errors;
 *   FERRY_ERR_TIMEOUT if, at the deadline, posted work is incomplete, a peer has not answered or still maps
 *     the memory, or a network library hangs;
 *   FERRY_ERR_PEER_GONE if a peer has aborted and may still write to this rank (a peer's exit is no error);
 *   FERRY_ERR_ABORTED if this rank aborts during the call;
 *   FERRY_ERR_MEMORY, FERRY_ERR_SYSTEM or FERRY_ERR_DENIED if a control message cannot be exchanged.
 */

/* Returns the name of a status, such as "FERRY_ERR_TIMEOUT", or "not a Ferry status". */
const char *ferry_status_name(int status);

/*
 * Returns the reason for this thread's latest failed call. Read it before the thread makes another call. The
 * calls of <ferry/device.h> leave no reason here, so ask ferry_channel_status() about those.
 */
const char *ferry_last_error(void);

/* ---- Settings ---- */

/* As a setting's value: Ferry chooses. */
#define FERRY_AUTO (-1)

/* As a setting's value or a result: no GPU, no NUMA node, no rank or no time limit. */
#define FERRY_NONE (-2)

/* How much is logged. Each level includes those before it. */
enum ferry_log_level { FERRY_LOG_ERROR, FERRY_LOG_WARN, FERRY_LOG_INFO, FERRY_LOG_DEBUG };

/* How the `cuda_ipc` transport moves data: only by the driver's copies, or by Ferry's copy kernel. */
enum ferry_copy { FERRY_COPY_ENGINE, FERRY_COPY_KERNEL };

/* Whether posting threads may do short work to a mapped peer themselves, or leave everything to the proxy. */
enum ferry_path { FERRY_PATH_AUTO, FERRY_PATH_PROXY };

/* How a NIC reaches GPU memory: not at all, through dma-buf, or through the peer memory kernel module. */
enum ferry_gpu_direct { FERRY_GPU_DIRECT_NO, FERRY_GPU_DIRECT_DMABUF, FERRY_GPU_DIRECT_PEERMEM };

/*
 * How far a NIC is from a GPU, in NCCL's terms: on the same PCI switch, through several switches, on the same
 * NUMA node, or anywhere in the machine.
 */
enum ferry_distance { FERRY_DISTANCE_PIX, FERRY_DISTANCE_PXB, FERRY_DISTANCE_PHB, FERRY_DISTANCE_SYS };

/* How far apart two GPUs may be to map each other's memory: never, over NVLink only, or as above. */
enum ferry_p2p_level {
    FERRY_P2P_LEVEL_NONE,
    FERRY_P2P_LEVEL_NVL,
    FERRY_P2P_LEVEL_PIX,
    FERRY_P2P_LEVEL_PXB,
    FERRY_P2P_LEVEL_PHB,
    FERRY_P2P_LEVEL_SYS
};

/* The algorithm of an allreduce. docs/collectives.md describes each one. */
enum ferry_algorithm {
    FERRY_ALGORITHM_AUTO,
    FERRY_ALGORITHM_ONE_SHOT,
    FERRY_ALGORITHM_TWO_SHOT,
    FERRY_ALGORITHM_MULTICAST,
    FERRY_ALGORITHM_HIERARCHICAL,
};

/*
 * A communicator's settings. Each field after `size` can also be set by the environment variable
 * `FERRY_<FIELD>`, and docs/settings.md describes it. Fill the struct with ferry_options_init() before you
 * change a field.
 */
typedef struct ferry_options {
    size_t size;
    int64_t fifo_size;
    int64_t timeout_ms; /* or FERRY_NONE */
    int64_t gpu;        /* a device ordinal, FERRY_AUTO or FERRY_NONE */
    int64_t numa_node;  /* a node, FERRY_AUTO or FERRY_NONE */
    int64_t proxy_autostart;
    int64_t spin_us;
    int64_t sleep_us; /* or FERRY_AUTO */
    int64_t log;      /* a ferry_log_level */
    uint64_t counter_start;
    char transport[32];
    char socket_ifname[256];
    char address[288];
    char secret[256];
    int64_t copy;     /* a ferry_copy, or FERRY_AUTO */
    int64_t stuck_ms; /* or FERRY_AUTO, or FERRY_NONE */
    int64_t staging_size;
    int64_t proxy_threads;
    char nic[256];
    int64_t nic_count;    /* or FERRY_AUTO */
    int64_t gpu_direct;   /* a ferry_gpu_direct, or FERRY_AUTO */
    int64_t nic_atomics;  /* 0, 1 or FERRY_AUTO */
    int64_t ib_gid_index; /* or FERRY_AUTO */
    int64_t ib_mtu;       /* or FERRY_AUTO */
    int64_t ib_pkey;      /* or FERRY_AUTO */
    int64_t ib_traffic_class;
    int64_t ib_service_level;
    int64_t ib_timeout;
    int64_t ib_queue_depth;
    int64_t multicast; /* 0, 1 or FERRY_AUTO */
    int64_t algorithm; /* a ferry_algorithm */
    int64_t reproducible;
    int64_t check_calls;
    int64_t coll_blocks;
    int64_t island_size;
    int64_t keepalive_ms; /* or FERRY_AUTO, or FERRY_NONE */
    int64_t report_ms;    /* or FERRY_AUTO, or FERRY_NONE */
    int64_t counters;
    int64_t nvtx;
    int64_t trace_events;
    char trace[256];
    int64_t path; /* a ferry_path */
    char ib_hca[256];
    int64_t gpu_direct_level; /* a ferry_distance, or FERRY_AUTO */
    int64_t nvlink_fabric;
    int64_t p2p_level; /* a ferry_p2p_level, or FERRY_AUTO */
} ferry_options;

/*
 * Fills `options` with the defaults, overridden by the environment. A call that takes options does this
 * itself if it is given NULL.
 * Errors: FERRY_ERR_ARGUMENT if `options` is NULL, the size is too small, or a variable has a value that is
 * not allowed.
 */
int ferry_options_init_sized(ferry_options *options, size_t size);
#define ferry_options_init(options) ferry_options_init_sized(options, sizeof(ferry_options))

/*
 * Sets one field from text, as its environment variable would. An example is the name "FERRY_FIFO_SIZE" with
 * the value "4k".
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, the name is unknown, the value is not allowed, or
 * `options` was not initialised.
 */
int ferry_options_set(ferry_options *options, const char *name, const char *value);

/* The description of one setting, for a tool to print. */
typedef struct ferry_setting_info {
    const char *name;
    const char *default_value;
    const char *help;
    char allowed[96];
    char value[288]; /* a secret is hidden */
} ferry_setting_info;

/* Returns the number of settings. */
int ferry_setting_count(void);

/*
 * Describes setting number `index`, from 0, with its value in `options`, or with NULL in the environment.
 * Errors: FERRY_ERR_ARGUMENT if `info` is NULL, `index` is out of range, or some setting has a value that is
 * not allowed.
 */
int ferry_setting_query_sized(const ferry_options *options, int index, ferry_setting_info *info, size_t size);
#define ferry_setting_query(options, index, info) \
    ferry_setting_query_sized(options, index, info, sizeof(ferry_setting_info))

/* ---- This machine ---- */

/* The description of one GPU. `major` and `minor` are its compute capability. */
typedef struct ferry_gpu_info {
    char name[96];
    char uuid[48];
    char pci[16];
    int numa_node; /* -1 if unknown */
    int major, minor;
    uint64_t memory_bytes;
} ferry_gpu_info;

/*
 * Gives the number of GPUs that this process sees. If none is usable, the call fails and says why.
 * Errors: FERRY_ERR_UNSUPPORTED if there is no GPU, no driver for CUDA 12.0 or later, or no CUDA in this
 * build; FERRY_ERR_CUDA or FERRY_ERR_MEMORY if the driver fails to start; FERRY_ERR_ARGUMENT if `count` is
 * NULL.
 */
int ferry_gpu_count(int *count);

/*
 * Describes the GPU with the device ordinal `gpu`.
 * Errors: FERRY_ERR_ARGUMENT if `info` is NULL or there is no such ordinal; FERRY_ERR_UNSUPPORTED if no GPU
 * is usable; FERRY_ERR_CUDA or FERRY_ERR_MEMORY if the driver fails.
 */
int ferry_gpu_query_sized(int gpu, ferry_gpu_info *info, size_t size);
#define ferry_gpu_query(gpu, info) ferry_gpu_query_sized(gpu, info, sizeof(ferry_gpu_info))

/* Returns the name of this build's transport number `index`, best first from 0, or NULL after the last. */
const char *ferry_transport_name(int index);

/* ---- Communicators ---- */

/* Creating a communicator is collective, and starts its proxy. If one rank cannot start, all ranks fail. */

/*
 * Agreement errors:
 *   the peer errors, where FERRY_ERR_REMOTE means that the call has failed on another rank;
 *   FERRY_ERR_MISMATCH if an earlier collective call failed here after it had succeeded on other ranks, which
 *     only ferry_comm_shrink() cures.
 */

/*
 * Creation errors:
 *   FERRY_ERR_ARGUMENT if a required pointer is NULL, or a rank, size or setting is not allowed;
 *   FERRY_ERR_UNSUPPORTED if this rank cannot use the GPU or the transport that its settings name;
 *   the agreement errors.
 */

/*
 * Collective. Creates a communicator from the environment that mpirun, torchrun or srun has set. Without a
 * launcher, the communicator has one rank.
 * Errors: the creation errors; FERRY_ERR_ARGUMENT if the launcher's variables are wrong, or if the job spans
 * nodes and neither they nor FERRY_ADDRESS say where rank 0 is; FERRY_ERR_SYSTEM if the job needs the user's
 * key file and cannot make or read it; FERRY_ERR_DENIED if that file is not private, or the rank is taken.
 */
int ferry_comm_create(const ferry_options *options, ferry_comm **comm);

/*
 * The caller's allgather. It gathers `bytes` from every rank into `all` in rank order, and returns 0 if it
 * succeeds.
 */
typedef int (*ferry_allgather_fn)(void *context, const void *mine, void *all, size_t bytes);

/*
 * Collective. Creates a communicator through the caller's own allgather, which Ferry does not use after the
 * call. ferry_comm_create_mpi() does this for MPI.
 * Errors: the creation errors; FERRY_ERR_SYSTEM if the allgather returns anything but 0; FERRY_ERR_ARGUMENT
 * if it does not gather in rank order.
 */
int ferry_comm_create_allgather(ferry_allgather_fn allgather, void *context, int rank, int size,
                                const ferry_options *options, ferry_comm **comm);

/*
 * Collective. Creates a communicator of the ranks that hold the same `secret`. Rank 0 listens at `address`,
 * which is "host:port" or "[ipv6]:port", and the others connect to it.
 * Errors: the creation errors; FERRY_ERR_ARGUMENT if the secret is empty, or the address is malformed or
 * unknown.
 */
int ferry_comm_create_address(const char *address, const char *secret, int rank, int size,
                              const ferry_options *options, ferry_comm **comm);

/*
 * An address and a fresh secret, like NCCL's unique id. An id is good for one communicator. Whoever holds it
 * can join, so send it to the other ranks privately.
 */
typedef struct ferry_id {
    unsigned char bytes[128];
} ferry_id;

/*
 * Makes an id in the process that will be rank 0. That process listens from now until rank 0 has started.
 * Errors: FERRY_ERR_ARGUMENT if `id` is NULL, a setting is not allowed, or FERRY_SOCKET_IFNAME matches no
 * interface; FERRY_ERR_MEMORY or FERRY_ERR_SYSTEM if the listener cannot be made.
 */
int ferry_id_create(const ferry_options *options, ferry_id *id);

/*
 * Makes an id in any process, even one that will have no rank. A thread in that process tells the ranks where
 * rank 0 is, so the process must live until all ranks have come. All of the process's ids share the thread
 * and its listeners, which stay until every id has been used or aborted.
 * Errors: FERRY_ERR_ARGUMENT if `id` is NULL, a setting is not allowed, or FERRY_SOCKET_IFNAME matches no
 * interface; FERRY_ERR_MEMORY or FERRY_ERR_SYSTEM if a listener or the thread cannot be made.
 */
int ferry_id_create_anywhere(const ferry_options *options, ferry_id *id);

/*
 * Cancels a start, from any thread. This process's calls of ferry_comm_create_id() that are waiting for the
 * id's other ranks fail, and so do the calls of the ranks that have already come. If this process made the
 * id, the id cannot be used again.
 * Errors: FERRY_ERR_ARGUMENT if the id is NULL or damaged.
 */
int ferry_id_abort(const ferry_id *id);

/*
 * Collective. Creates a communicator of the `size` ranks that hold the id.
 * Errors: the creation errors; FERRY_ERR_ABORTED if this process calls ferry_id_abort() meanwhile;
 * FERRY_ERR_ARGUMENT if the id is damaged, or if rank 0 passes one from ferry_id_create() that is used up or
 * that another process made.
 */
int ferry_comm_create_id(const ferry_id *id, int rank, int size, const ferry_options *options,
                         ferry_comm **comm);

/*
 * Collective. Gives the ranks of each colour, a number from 0 up, a new communicator. They are numbered in
 * the order of their keys, and for equal keys in that of their old ranks. A rank whose colour is FERRY_NONE
 * gets NULL.
 *
 * With NULL `options` the child has the parent's settings, and a GPU of FERRY_AUTO is the parent's GPU. The
 * child starts with no regions or channels, and may outlive its parent.
 * Errors: the communicator errors; the creation errors; FERRY_ERR_ARGUMENT for any other negative colour.
 */
int ferry_comm_split(ferry_comm *parent, int colour, int key, const ferry_options *options,
                     ferry_comm **child);

/*
 * Creates a communicator of the parent's surviving ranks, which keep their order. It leaves out the ranks
 * that have exited or destroyed the parent, even during the call. It also leaves out the `count` ranks in
 * `excluded`, such as stopped ones. All other ranks call it, with the same list.
 *
 * It works after ferry_comm_abort(), which is the way to get the survivors out of their waits. The options
 * and the child are as for ferry_comm_split().
 * Errors: the usage errors; the creation errors; FERRY_ERR_ARGUMENT if `excluded` names the caller or no
 * rank; FERRY_ERR_MISMATCH if the lists differ.
 */
int ferry_comm_shrink(ferry_comm *parent, const int *excluded, size_t count, const ferry_options *options,
                      ferry_comm **child);

/*
 * Collective. Creates a communicator of `size` ranks: the parent's, which keep their numbers, and new ranks
 * with the numbers after those. Each new rank calls ferry_comm_create_id() with the id and the same size.
 * At least one of the parent's ranks passes the id, and the others may pass NULL. An id from
 * ferry_id_create() must have been made by rank 0.
 *
 * The parent stays usable, also if a new rank fails, exits or does not come. Such a failure uses up the id.
 * The options and the child are as for ferry_comm_split().
 * Errors: the communicator errors; the creation errors; FERRY_ERR_ARGUMENT if `size` is not above the
 * parent's, no rank passes an id, or the id is damaged; FERRY_ERR_MISMATCH if the sizes or the ids differ;
 * FERRY_ERR_ABORTED after ferry_comm_cancel_grow(), or if this process calls ferry_id_abort() meanwhile.
 */
int ferry_comm_grow(ferry_comm *parent, const ferry_id *id, int size, const ferry_options *options,
                    ferry_comm **child);

/*
 * Makes the ferry_comm_grow() that another thread is in stop waiting for new ranks, and fail on all ranks.
 * That call still waits for the parent's ranks, and the parent stays usable. Without such a call, this does
 * nothing.
 * Errors: FERRY_ERR_ARGUMENT if `parent` is NULL, or the caller is a forked child.
 */
int ferry_comm_cancel_grow(ferry_comm *parent);

/*
 * Closes the channels, releases the regions and frees the port tables that are left, and then frees the
 * communicator. It is not collective, but for each team that is left it waits as ferry_team_destroy() does.
 * No kernel may be using the communicator. NULL is allowed.
 *
 * The communicator is gone after any result but FERRY_ERR_ARGUMENT. After an error, a peer may still write to
 * memory that was in its regions.
 * Errors: the teardown errors; FERRY_ERR_TIMEOUT if messages that were sent have not arrived by the deadline.
 */
int ferry_comm_destroy(ferry_comm *comm);

/*
 * Ends every wait of this rank, and the peers' waits for it, without calling the CUDA driver. Afterwards only
 * queries, ferry_comm_shrink() and the calls that close, release or destroy something work.
 *
 * A close, release or destroy on this rank then gives the peers at most 2 s to stop writing. The same calls
 * on a peer give this rank as long, and then fail with FERRY_ERR_PEER_GONE.
 * Errors: FERRY_ERR_ARGUMENT if `comm` is NULL, or the caller is a forked child.
 */
int ferry_comm_abort(ferry_comm *comm);

/*
 * Returns FERRY_OK unless this rank has aborted the communicator. It takes no lock.
 * Errors: FERRY_ERR_ABORTED after the abort; FERRY_ERR_ARGUMENT if `comm` is NULL, or the caller is a forked
 * child.
 */
int ferry_comm_status(const ferry_comm *comm);

/*
 * Returns this rank's number, from 0.
 * Errors: FERRY_ERR_ARGUMENT if `comm` is NULL.
 */
int ferry_comm_rank(const ferry_comm *comm);

/*
 * Returns the number of ranks, which does not count added peers.
 * Errors: FERRY_ERR_ARGUMENT if `comm` is NULL.
 */
int ferry_comm_size(const ferry_comm *comm);

/*
 * Gives the settings that the communicator was made with, except for the secret.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL.
 */
int ferry_comm_options_sized(const ferry_comm *comm, ferry_options *options, size_t size);
#define ferry_comm_options(comm, options) ferry_comm_options_sized(comm, options, sizeof(ferry_options))

/* Where a rank runs. */
typedef struct ferry_rank_info {
    char host[64];
    int node; /* numbered from 0, in order of lowest rank */
    int local_rank, local_size;
    int gpu; /* the ordinal in that rank's process, or FERRY_NONE */
    char gpu_uuid[48];
    int gpu_ranks;    /* ranks on that GPU, this one included */
    int takes_turns;  /* it shares the GPU with another process, without MPS */
    int numa_node;    /* where its proxy runs, or FERRY_NONE */
    int proxy_yields; /* its proxy has no core of its own */
    char nic[32];     /* the interface that other nodes reach it on; empty in a job on one node */
    int parent_rank;  /* in this rank's parent of a split, shrink or grow, or FERRY_NONE */
    /* The same for all GPUs in one clique of a multi-node NVLink cluster; 0 if the rank is in none. */
    uint32_t nvlink_domain;
} ferry_rank_info;

/*
 * Describes a rank of the communicator, or an added peer.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, or there is no such rank or peer.
 */
int ferry_rank_query_sized(const ferry_comm *comm, int rank, ferry_rank_info *info, size_t size);
#define ferry_rank_query(comm, rank, info) ferry_rank_query_sized(comm, rank, info, sizeof(ferry_rank_info))

/* ---- Transports and placement ---- */

/*
 * Probe errors:
 *   FERRY_ERR_UNSUPPORTED if this rank lacks the transport's hardware or library;
 *   FERRY_ERR_ARGUMENT if a pointer is NULL, this build has no such transport, a setting does not suit the
 *     NIC, or the caller is a forked child;
 *   FERRY_ERR_LIMIT if the rank already uses the most NICs that it can;
 *   FERRY_ERR_TIMEOUT or FERRY_ERR_ABORTED if the deadline or an abort ends a wait for a network library;
 *   the resource errors.
 */

/*
 * Returns FERRY_OK if this rank can use the named transport. If it cannot, ferry_last_error() says why.
 * Asking about a network transport loads its library.
 * Errors: the probe errors.
 */
int ferry_transport_status(ferry_comm *comm, const char *name);

/*
 * Works as ferry_transport_status(), and for a network transport also writes to `text` which NICs it uses,
 * and how. For another transport the text is empty.
 * Errors: the probe errors.
 */
int ferry_transport_describe(ferry_comm *comm, const char *name, char *text, size_t capacity);

/* A provider: one of the back ends of a transport's library, such as libfabric's "efa". */
typedef struct ferry_provider_info {
    char name[64];
    int status;       /* FERRY_OK if this rank can use it */
    char detail[400]; /* how it would, or why not */
} ferry_provider_info;

/*
 * Tries a transport's provider number `index`, best first from 0. An unusable provider is no error of this
 * call, and shows in `info->status`. After the last provider, or if the transport has none, `info->name` is
 * empty.
 * Errors: the probe errors; FERRY_ERR_ARGUMENT if `index` is negative.
 */
int ferry_provider_query_sized(ferry_comm *comm, const char *transport, int index, ferry_provider_info *info,
                               size_t size);
#define ferry_provider_query(comm, transport, index, info) \
    ferry_provider_query_sized(comm, transport, index, info, sizeof(ferry_provider_info))

/*
 * Moves the calling thread to the proxy's NUMA node, as far as the thread's own CPU mask allows.
 * Errors: FERRY_ERR_ARGUMENT if `comm` is NULL.
 */
int ferry_bind_thread(const ferry_comm *comm);

/* ---- Messages for set-up ---- */

/* These calls exchange host memory over the control sockets, and are not meant for the data path. */

/*
 * Collective. Waits until every rank has called it.
 * Errors: the communicator errors; the agreement errors.
 */
int ferry_barrier(ferry_comm *comm);

/*
 * Collective. Gathers `bytes` from every rank's `mine` into `all`, in rank order.
 * Errors: the communicator errors; the agreement errors; FERRY_ERR_ARGUMENT if the ranks pass different
 * sizes; FERRY_ERR_LIMIT if the result would exceed 1 GiB.
 */
int ferry_allgather(ferry_comm *comm, const void *mine, void *all, size_t bytes);

/*
 * Sends a message to `peer`, without waiting for the peer to receive it. Messages with the same peer and tag
 * keep their order. A message whose send has failed is never received.
 * Errors: the communicator errors; the peer errors; FERRY_ERR_ARGUMENT if there is no such peer;
 * FERRY_ERR_LIMIT if the message exceeds 1 GiB, or the peer would have over 2^20 messages or 4 GiB unread.
 */
int ferry_send(ferry_comm *comm, int peer, uint32_t tag, const void *data, size_t bytes);

/*
 * Waits for the next message from `peer` with `tag`, and copies it to `data`. Unless `bytes` is NULL, it gets
 * the message's size, even if the message does not fit.
 * Errors: the communicator errors; the peer errors; FERRY_ERR_ARGUMENT if there is no such peer, or if the
 * message exceeds `capacity`, in which case it stays queued.
 */
int ferry_recv(ferry_comm *comm, int peer, uint32_t tag, void *data, size_t capacity, size_t *bytes);

/* ---- Peers outside the communicator ---- */

/* A rank can add a rank of another communicator as a peer, and drop it again. None of this is collective. */

/* A rank's address and a secret. Send it privately. It stays valid for as long as the communicator exists. */
typedef struct ferry_address_blob {
    unsigned char bytes[1024];
} ferry_address_blob;

/*
 * Gives the blob with which another rank can add this one. From then on, this rank listens for TCP on all
 * its usable interfaces, which FERRY_SOCKET_IFNAME can restrict.
 * Errors: the communicator errors; FERRY_ERR_ARGUMENT if FERRY_SOCKET_IFNAME matches no interface;
 * FERRY_ERR_MEMORY or FERRY_ERR_SYSTEM if a listener cannot be made.
 */
int ferry_address_export(ferry_comm *comm, ferry_address_blob *blob);

/*
 * Adds the rank that exported `blob` as a peer. Both ranks call it, each with the other's blob, in any order.
 * The call does not wait for the other rank, but later work that needs it does, up to the deadline.
 *
 * `peer` gets the lowest free number from ferry_comm_size() up, which calls accept wherever they take a rank.
 * Collectives and shared regions leave an added peer out.
 * Errors: the communicator errors; FERRY_ERR_ARGUMENT if the blob is damaged, is from this communicator or
 * has been added already; FERRY_ERR_DENIED if it is for another protocol version; FERRY_ERR_LIMIT if the rank
 * has 4,096 added peers.
 */
int ferry_peer_add(ferry_comm *comm, const ferry_address_blob *blob, int *peer);

/*
 * Drops an added peer. The call completes what was posted to the peer, closes and frees the channels to it,
 * and ends all access to regions in both directions. Once it has returned FERRY_OK, neither rank writes
 * anything more to the other. The peer sees FERRY_ERR_PEER_GONE.
 *
 * Like ferry_region_release(), it waits until the peer has closed its memory channels and unmapped this
 * rank's memory. Unmap the regions that were imported from the peer before the call, and release them as
 * usual.
 *
 * A peer across `verbs`, `tcp` or `ucx` that does not answer is shut out at the deadline, and the call
 * succeeds. With any other such peer the call fails, and the peer's number is then good only for calling it
 * again.
 * Errors: the teardown errors; FERRY_ERR_ARGUMENT if `peer` is no added peer, its memory is still
 * mapped here, or another thread is dropping it.
 */
int ferry_peer_drop(ferry_comm *comm, int peer);

/* ---- The proxy ---- */

/*
 * Has the proxy take triggers from the FIFOs again after ferry_proxy_stop(), or for the first time if
 * FERRY_PROXY_AUTOSTART is off.
 * Errors: the communicator errors.
 */
int ferry_proxy_start(ferry_comm *comm);

/*
 * Has the proxy take the triggers that have been posted so far, and then leave new ones in the FIFOs until
 * ferry_proxy_start(). Closing a channel, releasing a region or removing a handler still makes the proxy take
 * all that was posted before that call.
 * Errors: the communicator errors; FERRY_ERR_TIMEOUT if the proxy has not taken the triggers by the deadline.
 */
int ferry_proxy_stop(ferry_comm *comm);

/* ---- Memory and regions ---- */

/*
 * Region errors:
 *   the communicator errors;
 *   FERRY_ERR_ARGUMENT if the memory is not mapped, has been freed, runs past its allocation or is on another
 *     GPU;
 *   FERRY_ERR_LIMIT if it exceeds 64 TiB, or the communicator has 65,536 regions;
 *   the peer errors.
 */

/* The memory that ferry_alloc() allocates. */
enum ferry_memory_kind {
    FERRY_MEMORY_AUTO = 0, /* GPU memory if the rank has a GPU, else host memory, as for FERRY_SIDE_AUTO */
    FERRY_MEMORY_HOST = 1, /* shared memory; pinned, so that kernels reach it, if the rank has a GPU */
    FERRY_MEMORY_GPU = 2,
};

/*
 * Allocates zeroed memory that peers can map directly. The size is rounded up to whole pages, or to the GPU's
 * allocation granularity. The memory may outlive the communicator.
 * Errors: the usage errors; the resource errors; FERRY_ERR_ARGUMENT if `bytes` is 0 or over 64 TiB, or `kind`
 * is unknown; FERRY_ERR_UNSUPPORTED for GPU memory on a rank without a GPU; FERRY_ERR_TIMEOUT if the GPU has
 * not zeroed the memory by the deadline.
 */
int ferry_alloc(ferry_comm *comm, enum ferry_memory_kind kind, size_t bytes, void **pointer);

/*
 * Works as ferry_alloc() before there is a communicator. The memory is for ranks on the GPU with the ordinal
 * `gpu`, or with FERRY_NONE for ranks without a GPU.
 * Errors: the resource errors; FERRY_ERR_ARGUMENT if `pointer` is NULL, `bytes` is 0 or over 64 TiB, or
 * `gpu`, `kind` or a setting in the environment is not allowed; FERRY_ERR_UNSUPPORTED if it needs a GPU and
 * has none; FERRY_ERR_TIMEOUT if the GPU has not zeroed the memory by the deadline.
 */
int ferry_alloc_on(int gpu, enum ferry_memory_kind kind, size_t bytes, void **pointer);

/*
 * Frees memory from ferry_alloc() or ferry_alloc_on(). The memory stays until the regions in it have been
 * released too. NULL is allowed.
 * Errors: FERRY_ERR_ARGUMENT if `pointer` is not from those calls, or was freed before.
 */
int ferry_free(void *pointer);

/*
 * Collective. Makes one region from the memory that each rank passes, so that a channel to any rank reaches
 * that rank's part. Sizes may differ by rank, and may be 0. If the call fails on one rank, it fails on all.
 *
 * Any memory will do. Memory that a peer cannot map is staged, which means that it is copied in parts through
 * a buffer that the peer does reach.
 * Errors: the region errors; the agreement errors.
 */
int ferry_region_share(ferry_comm *comm, void *pointer, size_t bytes, ferry_region **region);

/*
 * Makes a region of this rank's memory alone, and is not collective. The region serves as the local side of
 * puts and gets, and as the remote side for peers that import it.
 * Errors: the region errors.
 */
int ferry_region_register(ferry_comm *comm, void *pointer, size_t bytes, ferry_region **region);

/* What a peer needs to import a region. */
typedef struct ferry_region_blob {
    unsigned char bytes[64];
} ferry_region_blob;

/*
 * Gives the blob with which a peer can import this rank's memory in the region. For a region that was
 * imported, the blob names its owner's memory.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, or the region was imported from an added peer.
 */
int ferry_region_export(const ferry_region *region, ferry_region_blob *blob);

/*
 * Makes a region that names the exporter's memory, for use on channels to the exporter. It is not collective.
 * Errors: the communicator errors; the peer errors; FERRY_ERR_ARGUMENT if the blob is damaged, or is neither
 * from this communicator nor from an added peer; FERRY_ERR_LIMIT if the communicator has 65,536 regions.
 */
int ferry_region_import(ferry_comm *comm, const ferry_region_blob *blob, ferry_region **region);

/* Returns the value by which puts, gets and adds name the region. */
ferry_ref ferry_region_ref(const ferry_region *region);

/*
 * Returns the same with the address of this rank's memory in the region, for FERRY_AT(). An imported region
 * has no such memory, so its `base` is NULL.
 */
ferry_heap ferry_region_heap(const ferry_region *region);

/* How a channel's transport reaches some memory. */
enum ferry_way {
    FERRY_WAY_NONE,          /* there is no such memory, or nothing reaches it */
    FERRY_WAY_ADDRESS,       /* it is in this process, so its address is used */
    FERRY_WAY_SHARED_MEMORY, /* host memory, mapped by a descriptor */
    FERRY_WAY_LEGACY_IPC,    /* mapped by a CUDA IPC handle */
    FERRY_WAY_DESCRIPTOR,    /* VMM memory, mapped by a descriptor for each segment */
    FERRY_WAY_FABRIC,        /* VMM memory, mapped by a fabric handle for each segment */
    FERRY_WAY_POOL,          /* mapped through an exported CUDA memory pool */
    FERRY_WAY_STAGED,        /* copied in parts, through memory that the transport does reach */
    FERRY_WAY_NETWORK,       /* registered with a NIC */
};

/* One rank's memory in a region, as a channel reaches it. */
typedef struct ferry_region_info {
    enum ferry_way way;
    uint64_t bytes;
    char memory[32];  /* what it is: "managed memory" */
    char reason[400]; /* why it is staged or out of reach */
} ferry_region_info;

/*
 * Describes how `channel` reaches this rank's memory in the region, in `own`, and its peer's, in `peers`.
 * Either of those two may be NULL.
 * Errors: FERRY_ERR_ARGUMENT if the region or the channel is NULL, they are of different communicators, or
 * the caller is a forked child; FERRY_ERR_PEER_GONE if the peer had gone before the channel was opened.
 */
int ferry_region_query_sized(ferry_region *region, const ferry_channel *channel, ferry_region_info *own,
                             ferry_region_info *peers, size_t size);
#define ferry_region_query(region, channel, own, peers) \
    ferry_region_query_sized(region, channel, own, peers, sizeof(ferry_region_info))

/*
 * Maps the memory that rank `owner` has in the region, so that `side` can load and store it. It is not
 * collective. Match each map with a ferry_region_unmap() before you release the region. The owner's release
 * waits for that too.
 * Errors: the communicator errors; the peer errors; FERRY_ERR_ARGUMENT if `side` is unknown, or `owner` has
 * no part in the region; FERRY_ERR_UNSUPPORTED if the memory is read-only, would be staged or is out of the
 * side's reach; FERRY_ERR_CLOSED or FERRY_ERR_UNSUPPORTED if the owner has released it.
 */
int ferry_region_map(ferry_region *region, int owner, enum ferry_side side, ferry_view *view);

/*
 * Undoes one ferry_region_map() of that owner's memory.
 * Errors: FERRY_ERR_ARGUMENT if `region` is NULL, that memory is not mapped, or the caller is a forked child.
 */
int ferry_region_unmap(ferry_region *region, int owner);

/*
 * Releases a region, and is not collective. The call completes the puts that this rank has posted. Once it
 * has returned FERRY_OK, nobody writes to the memory. After a failure somebody still may, and the call can be
 * made again. NULL is allowed.
 *
 * Like `cudaFree`, it may wait for this process's kernels. You can reuse the memory at once. But CUDA
 * requires that memory from `cudaMalloc` or an exported pool is freed only after the ranks that imported it
 * have released their regions too.
 * Errors: the teardown errors; FERRY_ERR_ARGUMENT if this rank still has the region mapped, or a memory
 * channel open on it.
 */
int ferry_region_release(ferry_region *region);

/* ---- Port channels ---- */

/*
 * A port channel joins this rank to one peer. Its poster side posts triggers, and its waiter side waits on a
 * semaphore that counts the peer's signals. Both use the calls of <ferry/device.h>. A channel that has ended
 * keeps the status that ended it, which is one of the channel errors.
 */

/*
 * Open errors:
 *   the communicator errors;
 *   the peer errors;
 *   FERRY_ERR_ARGUMENT if the peer or an option is not allowed, or the two ends' options disagree;
 *   FERRY_ERR_UNSUPPORTED if no allowed transport reaches the peer, or a side is the kernel on a rank without
 *     a GPU;
 *   FERRY_ERR_LIMIT if either rank has run out of channels or NICs;
 *   FERRY_ERR_CLOSED if an earlier open with the tag got no answer in time, so that the tag has failed for
 *     good.
 */

/*
 * Channel errors:
 *   FERRY_ERR_ABORTED if this rank has aborted;
 *   FERRY_ERR_PEER_GONE if the peer has exited, aborted or dropped this rank;
 *   FERRY_ERR_CLOSED if the peer has closed its end;
 *   FERRY_ERR_REMOTE if the peer's end, or its part of a transfer, has failed;
 *   FERRY_ERR_TRIGGER if the proxy has refused a trigger, such as one with a range outside its region;
 *   FERRY_ERR_TIMEOUT if a full FIFO or a network link has made no progress for a whole deadline;
 *   FERRY_ERR_STUCK if the CUDA driver has held up a copy for FERRY_STUCK_MS;
 *   the resource errors, if the transport has failed;
 *   any status with which a custom trigger or a call on a stream has failed the channel.
 */

/* Collectives take their channels' tags from this value on, so keep your own tags below it. */
#define FERRY_COLL_TAGS 0xe0000000U

/* Teams take their channels' tags from this value on. */
#define FERRY_TEAM_TAGS 0xf0000000U

/* The options of a port channel. A zeroed struct has the defaults. */
typedef struct ferry_channel_options {
    uint32_t tag; /* this rank's nth open with a tag matches the peer's nth with that tag */
    /*
     * Channels with the same peer, transport and number here share a connection. The number is below 64, and
     * picks the NIC and the proxy thread.
     */
    uint32_t connection;
    enum ferry_side poster; /* who posts and flushes */
    enum ferry_side waiter; /* who waits for the peer's signals */
    const char *transport;  /* NULL for the communicator's setting */
    /*
     * Counts the peer's signals on the semaphore of the channel named here, and not on a new one. The peer
     * must name its own end of that channel.
     */
    const ferry_channel *share_semaphore;
    const char *nic; /* a NIC's name, used at the peer too if it has one; NULL lets `connection` pick */
    int64_t path;    /* a ferry_path. With FERRY_PATH_AUTO, the communicator's setting decides. */
} ferry_channel_options;

/*
 * Opens this rank's end of a port channel to `peer`, which may be this rank itself. The call does not wait
 * for the peer to open its end, and the channel can be used at once. NULL `options` are the defaults.
 * Errors: the open errors.
 */
int ferry_channel_open_sized(ferry_comm *comm, int peer, const ferry_channel_options *options, size_t size,
                             ferry_channel **channel);
#define ferry_channel_open(comm, peer, options, channel) \
    ferry_channel_open_sized(comm, peer, options, sizeof(ferry_channel_options), channel)

/* Returns the value that the calls of <ferry/device.h> take for a port channel. Pass it to your kernel. */
ferry_port ferry_channel_port(const ferry_channel *channel);

/*
 * Returns the name of the channel's transport, or "none" if the peer had gone before the channel was opened.
 */
const char *ferry_channel_transport(const ferry_channel *channel);

/*
 * Returns FERRY_OK, or the status that has ended the channel, with the reason in ferry_last_error().
 * Errors: the channel errors; FERRY_ERR_ARGUMENT if `channel` is NULL, or the caller is a forked child or a
 * handler on another proxy thread than the channel's.
 */
int ferry_channel_status(ferry_channel *channel);

/*
 * Completes what this rank has posted on the channel, and frees this end. Once the call has returned
 * FERRY_OK, neither end writes anything more. The peer can still consume the signals that it was sent.
 *
 * A failed channel closes like any other, so flush first if you need to learn of a failure. If the close
 * itself fails, it can be made again. NULL is allowed.
 * Errors: the teardown errors; FERRY_ERR_ARGUMENT for a channel from ferry_team_channel_member().
 */
int ferry_channel_close(ferry_channel *channel);

/*
 * Puts the ports of `count` channels into a table in memory that `side` can read, where ferry_port_find()
 * looks them up. The channels to each peer are numbered from 0, in the order given.
 * Errors: the communicator errors; the resource errors; FERRY_ERR_ARGUMENT if `side` is unknown, or an entry
 * is no port channel of `comm`; FERRY_ERR_UNSUPPORTED for kernels on a rank without a GPU; FERRY_ERR_LIMIT
 * for over 65,536 entries; FERRY_ERR_TIMEOUT if the table has not reached the GPU by the deadline.
 */
int ferry_port_table_create(ferry_comm *comm, ferry_channel *const *channels, size_t count,
                            enum ferry_side side, ferry_port_table *table);

/*
 * Frees a port table, and leaves its channels open.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if the table is another communicator's, or was destroyed
 * before.
 */
int ferry_port_table_destroy(ferry_comm *comm, ferry_port_table table);

/* ---- Memory channels ---- */

/*
 * A memory channel maps the peer's memory, and has a semaphore. Threads use it through <ferry/memory.h>.
 * ferry_channel_status() and ferry_channel_close() take memory channels too.
 */

/* The options of a memory channel. A zeroed struct has the defaults. */
typedef struct ferry_memory_channel_options {
    uint32_t tag;          /* matches ends as a port channel's does, but only with memory channels */
    enum ferry_side side;  /* who uses the channel; the same at both ends */
    const char *transport; /* that maps the memory; NULL for the communicator's setting */
} ferry_memory_channel_options;

/*
 * Opens this rank's end of a memory channel to `peer`, without waiting for the peer to open its end. The
 * channel maps the peer's memory in `region` until it is closed, as ferry_region_map() does. With a NULL
 * region the channel is only a semaphore. NULL `options` are the defaults.
 *
 * Nothing can stop the peer's stores. Closing this end only ends the peer's waits, and it is
 * ferry_region_release() that waits until the peer has closed its end too.
 * Errors: the open errors; FERRY_ERR_ARGUMENT if the region is another communicator's, or the peer has no
 * part in it; FERRY_ERR_UNSUPPORTED if the peer's memory cannot be mapped for the side; FERRY_ERR_CLOSED or
 * FERRY_ERR_UNSUPPORTED if the peer has released it.
 */
int ferry_memory_channel_open_sized(ferry_comm *comm, int peer, ferry_region *region,
                                    const ferry_memory_channel_options *options, size_t size,
                                    ferry_channel **channel);
#define ferry_memory_channel_open(comm, peer, region, options, channel)                                \
    ferry_memory_channel_open_sized(comm, peer, region, options, sizeof(ferry_memory_channel_options), \
                                    channel)

/* Returns the value that the calls of <ferry/memory.h> take for a memory channel. Pass it to your kernel. */
ferry_memory_port ferry_memory_channel_port(const ferry_channel *channel);

/* ---- Custom triggers ---- */

/* With ferry_call(), a kernel has the proxy run a function of yours, which is called a handler. */

/*
 * A handler. It runs on a proxy thread for each ferry_call(), so it must not block, call CUDA, or make
 * Ferry's set-up calls. With several proxy threads, it may run on several at once.
 *
 * Returning FERRY_OK completes the ticket. Returning FERRY_AGAIN leaves that to ferry_ticket_complete(), and
 * holds back the channel until then. Any other result fails the channel.
 */
typedef int (*ferry_handler_fn)(void *context, ferry_channel *channel, const ferry_payload *payload,
                                ferry_ticket ticket);

/*
 * Registers `function`, and gives the value by which ferry_call() names it. Each run of it gets `context`.
 * Errors: the communicator errors; FERRY_ERR_LIMIT if the communicator has 65,536 handlers; FERRY_ERR_MEMORY.
 */
int ferry_handler_add(ferry_comm *comm, ferry_handler_fn function, void *context, ferry_handler *handler);

/*
 * Runs the calls that have been posted, and removes the handler. It does not run again once this has
 * returned, even after a timeout or an abort.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if there is no such handler; FERRY_ERR_TIMEOUT or
 * FERRY_ERR_ABORTED if the deadline or an abort came before the proxy had taken the posted calls.
 */
int ferry_handler_remove(ferry_comm *comm, ferry_handler handler);

/*
 * Completes the ticket of a call whose handler returns FERRY_AGAIN. Any thread may do so, but not from within
 * that run of the handler. A `status` other than FERRY_OK fails the channel.
 * Errors: FERRY_ERR_ARGUMENT if no such ticket is pending on the channel, `channel` is NULL, or the caller is
 * a forked child or a handler on another proxy thread; the channel errors.
 */
int ferry_ticket_complete(ferry_channel *channel, ferry_ticket ticket, int status);

/* ---- Posting from a handler ---- */

/* A handler can post on any port channel of its own proxy thread. These calls never block. */

/*
 * Handler post errors:
 *   FERRY_AGAIN if the connection's backlog is full, in which case nothing was posted;
 *   FERRY_ERR_ARGUMENT if `channel` is NULL, or the caller is not a handler on the channel's proxy thread;
 *   FERRY_ERR_PORT for a memory channel or a team's channel;
 *   FERRY_ERR_CLOSED if either end is closed or being closed;
 *   FERRY_ERR_TRIGGER if the post itself is wrong, which also fails the channel;
 *   the channel errors.
 */

/* Each run of a handler has room for at least this many posts on the channel that called it. */
#define FERRY_HANDLER_POSTS 64

/*
 * Posts a ferry_put() from a handler.
 * Errors: the handler post errors.
 */
int ferry_handler_put(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                      uint64_t from_offset, uint64_t bytes);

/*
 * Posts a ferry_put_inline() from a handler.
 * Errors: the handler post errors.
 */
int ferry_handler_put_inline(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                             uint64_t bytes);

/*
 * Posts a ferry_signal() from a handler.
 * Errors: the handler post errors.
 */
int ferry_handler_signal(ferry_channel *channel);

#ifdef __cplusplus
}
#endif

#endif
