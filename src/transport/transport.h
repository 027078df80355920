/*
 * The table that every transport fills in. A transport moves ops over links. The proxy keeps the order, and
 * the core does the selection, staging and teardown.
 *
 * To add a transport that maps the peer's memory, write connect, attach, submit and progress, as mapped/shm.c
 * does. For a network, see net/am/backend.h, or net/network.h if the proxy can drive the NIC itself. Then
 * list the table in transport.c, and add its name to the set-ups in test/conformance/meson.build.
 *
 * The proxy cuts lists into plain ops, and strides too unless the transport takes them. A transport may
 * refuse an op for lack of room, and complete ops in any order. test/conformance/reorder.c does both.
 */
#ifndef FERRY_TRANSPORT_TRANSPORT_H
#define FERRY_TRANSPORT_TRANSPORT_H

#include "base/status.h"
#include "base/thread.h"
#include "device/memory.h"

enum ferry_capability {
    /*
     * A `fenced` op, and every op after it, reads and leaves the same bytes as if the link's earlier ops had
     * completed. It may still become visible first, so it is no flag: the two _BEHIND kinds are for that.
     */
    FERRY_CAP_ORDERED = 1 << 0,
    /* This rank's side of a put or get may be GPU memory. */
    FERRY_CAP_GPU_MEMORY = 1 << 1,
    /* What it attaches is mapped here: the proxy stores a FERRY_OP_SIGNAL itself, and views are possible. */
    FERRY_CAP_MAPS = 1 << 2,
    /* A put or get may have several blocks. Other transports get one op for each. */
    FERRY_CAP_STRIDES = 1 << 3,
    /* It maps memory on other nodes of one NVLink fabric too. */
    FERRY_CAP_NVLINK_FABRIC = 1 << 4,
    /* This network cannot shut out a peer that does not answer. */
    FERRY_CAP_CONNECTIONLESS = 1 << 5,
    /* It chooses its NICs by their distance from the GPU, and so uses all the nearest by default. */
    FERRY_CAP_NEAREST_NICS = 1 << 6,
};

enum ferry_op_kind {
    FERRY_OP_PUT,
    FERRY_OP_GET,           /* `from` is the peer's, and `to` this rank's */
    FERRY_OP_INLINE,        /* the low `bytes` of `value` */
    FERRY_OP_ADD,           /* adds `value` to a word, atomically */
    FERRY_OP_ADD_BEHIND,    /* the same after the link's earlier ops; later ops follow those too */
    FERRY_OP_SIGNAL,        /* stores `value` in a word. Its data has arrived, so it waits for nothing. */
    FERRY_OP_SIGNAL_BEHIND, /* the same, once the link's earlier ops have arrived */
    FERRY_OP_DRAIN, /* for cuda_ipc: sets the top bit of a GPU word, and waits until its low half is zero */
};

/* Complete means visible to the peer. From submit() until then, the op belongs to the transport. */
struct ferry_op {
    enum ferry_op_kind kind;
    int status; /* how it completed; the reason is in the link's `failure` */
    const struct ferry_memory *to, *from;
    uint64_t to_offset, from_offset, bytes, value;
    uint64_t increment;        /* of a signal: how far `value` lies beyond the word's last one */
    const ferry_piece *pieces; /* or NULL. A run is `value` such puts or gets, of `bytes` in all. */
    ferry_strides strides;     /* no blocks, unless there are several */
    bool fenced;               /* it and all after it were posted after a signal or flush */
    bool is_signalled;         /* a run with a fence ahead of each piece; other runs have none */
    bool is_hop;               /* a step of a staged op: the next one waits for it, so report it soon */
    struct ferry_op *next;     /* the transport's to use */
    uint64_t mark;             /* likewise */
};

struct ferry_op_queue {
    struct ferry_op *first, *last;
};

static inline void ferry_op_queue_push(struct ferry_op_queue *queue, struct ferry_op *op)
{
    op->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = op;
    queue->last = op;
}

/* NULL if it is empty. */
static inline struct ferry_op *ferry_op_queue_pop(struct ferry_op_queue *queue)
{
    struct ferry_op *op = queue->first;
    if (op)
        queue->first = op->next;
    return op;
}

/* Bytes that only the transport reads, and that it keeps for as long as the object that they describe. */
struct ferry_packed {
    const void *data;
    size_t bytes;
};

/* A transport's end of a connection: the first member of its own struct. */
struct ferry_link {
    uint32_t longest_in_run;    /* the most bytes in a piece; 0 if it takes no runs, as unordered ones must */
    bool copies_by_kernel;      /* so a further copy within the GPU needs no extra resource */
    bool is_on_cpu;             /* the CPU does its latest op, so a signal is quicker if it awaits that */
    bool lacks_atomics;         /* in the peer's GPU memory */
    bool reaches_only_gpu;      /* the peer's host memory cannot be attached */
    uint32_t multicast_sources; /* a bit for each type of memory that it can put to a multicast address */
    struct ferry_packed conn_info; /* a network's: what the peer needs to accept the link */
    struct ferry_error failure;
    /* progress() sets this while ops are held up for too long; they may yet complete. The proxy clears it. */
    struct ferry_error stall;
};

/* Where a rank is, as far as transports care. */
struct ferry_locality {
    struct ferry_token node;
    int rank;                    /* for error messages */
    int gpu;                     /* in that rank's numbering, or FERRY_NONE */
    char gpu_uuid[48];           /* empty without a GPU */
    uint32_t nvlink_domain;      /* as in ferry_rank_info */
    struct ferry_segment sample; /* of its GPU memory, which other nodes try to map */
};

/* The latest finding that the driver holds up a copy, for the hang report. */
struct ferry_driver_delay {
    _Atomic uint64_t seen_ns, late_ns;
    _Atomic bool is_accepted; /* the driver has the copy and does not run it; otherwise its call blocks */
};

struct ferry_route;     /* in net/route.h */
struct ferry_gpu_probe; /* in net/gpu_probe.h */

/* What a communicator lends to its transports. */
struct ferry_transport_host {
    int gpu; /* or FERRY_NONE */
    struct ferry_stream *stream;
    const struct ferry_backoff_config *backoff_config;
    uint64_t timeout_ns, stuck_ns;
    struct ferry_lookout *lookout;
    struct ferry_claims *claims; /* zeroed GPU memory for a copy queue, which outlasts the GPU's kernels */
    const ferry_options *options;
    struct ferry_driver_delay *delay;

    /* A network transport is started once for each NIC that the rank uses. */
    unsigned iface;     /* its index in the `keys` of a ferry_memory */
    char nic[64];       /* the NIC that a channel has named, or empty */
    unsigned nic_index; /* otherwise, which of FERRY_NIC's or the nearest NICs, modulo their number */
    char gpu_pci[16];   /* empty without a GPU */
    struct ferry_gpu_probe *gpu_probe; /* NULL without one */
    int local_rank;
    bool is_named;              /* the user has asked for this transport: see `check_default` */
    const atomic_bool *aborted; /* or NULL */
    int (*find_route)(void *context, int peer, struct ferry_route *route);
    void *context;
};

/* What submit() returns for an op that progress() will hand back. */
enum { FERRY_IN_FLIGHT = 1 };

struct ferry_transport {
    const char *name;
    unsigned capabilities;
    const struct ferry_network *network; /* in place of attach(); or NULL */
    const char *own_nics; /* a glob, or NULL. Where it matches, this network is tried before the others. */

    /* Set-up, on the caller's thread. Unless it is a network's, a link is released by free(). */
    int (*connect)(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                   struct ferry_link **link);
    /* Memory that fails here is staged. */
    int (*attach)(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                  const struct ferry_segment_source *segment_source, struct ferry_memory *memory);

    /* The data path, on the proxy thread, which must not wait, allocate or call CUDA. */

    /* FERRY_OK if it is complete, FERRY_IN_FLIGHT, or FERRY_AGAIN if there is no room for it now. */
    int (*submit)(struct ferry_link *link, struct ferry_op *op);
    /* Starts what was submitted, and queues completed ops in any order. Returns whether bytes moved. */
    bool (*progress)(struct ferry_link *link, struct ferry_op_queue *completed);

    /* The rest is optional, except that a network has start() and stop(). */

    /*
     * For a library that can also listen on TCP or shared memory, and lets strangers in there. Unless the
     * user has named the transport, this must succeed before it is started, and start() must leave those ways
     * out.
     */
    int (*check_default)(void);
    /* Finds out by trying whether the transport works here. */
    int (*start)(const struct ferry_transport_host *host, void **state);
    /* Afterwards no op in flight is touched. The links are released later. */
    void (*stop)(void *state);
    /* On the data path, if the link takes runs at all: whether one may follow this put or get. */
    bool (*takes_run)(const struct ferry_link *link, const struct ferry_op *leader, bool is_signalled);
    /* Tries one of its library's providers, or after the last leaves `info` empty. */
    int (*try_provider)(const struct ferry_transport_host *host, int index, ferry_provider_info *info);
};

enum { FERRY_MAX_TRANSPORTS = 16 };

/* Best first; NULL after the last. */
const struct ferry_transport *ferry_transport_at(int index);

/* The index of the transport to try at that turn. It is `turn`, unless a network has `own_nics` here. */
int ferry_transport_in_turn(int turn);

/* The index of a name in any letter case, or a failure that lists the names. */
int ferry_transport_find(const char *name);

/* Adds a test's transport as the last choice. Call it before any communicator exists. */
void ferry_transport_register(const struct ferry_transport *transport);

/* Fails if the peer is out of the transport's range. Only trying tells that of a network. */
int ferry_transport_reaches(const struct ferry_transport *transport, const struct ferry_locality *here,
                            const struct ferry_locality *there);

void ferry_link_destroy(const struct ferry_transport *transport, struct ferry_link *link);

/* [signal] Pairs with the acquire in ferry_source_acquire(): puts that completed earlier are visible. */
static inline void ferry_store_signal(const struct ferry_memory *to, uint64_t offset, uint64_t value)
{
    __atomic_store_n((uint64_t *)(to->base + offset), value, __ATOMIC_RELEASE);
}

static inline uint64_t ferry_op_pieces(const struct ferry_op *op)
{
    return op->pieces ? op->value : 1;
}

/* The bytes of all its blocks. */
static inline uint64_t ferry_op_bytes(const struct ferry_op *op)
{
    return op->strides.blocks > 0 ? op->strides.blocks * op->bytes : op->bytes;
}

/* The copy from byte `first` on, of at most `most` bytes: whole blocks, or a part of one. */
struct ferry_op ferry_op_part(const struct ferry_op *op, uint64_t first, uint64_t most);

/* Executes as much as `*budget` allows, which it lowers, from its `mark` on. Returns whether it is complete.
 */
bool ferry_op_advance_on_cpu(struct ferry_op *op, uint64_t *budget);

/* The budget between two calls of progress(), so that a large put does not hold up other connections. */
#define FERRY_CPU_SLICE ((uint64_t)256 << 10)

/* Moves `bytes` of those, starting at byte `first`. The CPU must reach both sides. */
void ferry_op_execute_on_cpu(const struct ferry_op *op, uint64_t first, uint64_t bytes);

extern const struct ferry_transport ferry_cuda_ipc_transport;
extern const struct ferry_transport ferry_shm_transport;
extern const struct ferry_transport ferry_verbs_transport;
extern const struct ferry_transport ferry_ucx_transport;
extern const struct ferry_transport ferry_libfabric_transport;
extern const struct ferry_transport ferry_tcp_transport;

#endif
