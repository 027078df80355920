/* The table that every transport fills in. docs/architecture.md says how to add one. */
#ifndef FERRY_TRANSPORT_TRANSPORT_H
#define FERRY_TRANSPORT_TRANSPORT_H

#include "base/status.h"
#include "base/thread.h"
#include "device/memory.h"

enum ferry_capability {
    /*
     * An op that is `fenced`, and those after it, read and leave the bytes that they would if the
     * connection's earlier ones had landed. They may show sooner, so they are no flags. For those, the
     * transport takes the two kinds that go behind.
     */
    FERRY_CAP_ORDERED = 1 << 0,
    /* This rank's side of a put or get may be GPU memory. */
    FERRY_CAP_GPU_MEMORY = 1 << 1,
    /* What it attaches is mapped here: the proxy stores a FERRY_OP_SIGNAL itself, and views are possible. */
    FERRY_CAP_MAPS = 1 << 2,
    /* A put or get may have several blocks. Other transports get one op for each. */
    FERRY_CAP_STRIDES = 1 << 3,
};

enum ferry_op_kind {
    FERRY_OP_PUT,
    FERRY_OP_GET,           /* `from` is the peer's, and `to` this rank's */
    FERRY_OP_INLINE,        /* the low `bytes` of `value` */
    FERRY_OP_ADD,           /* adds `value` to a word, atomically */
    FERRY_OP_ADD_BEHIND,    /* the same, after the connection's earlier ops, and so are those after it */
    FERRY_OP_SIGNAL,        /* stores `value` in a word. Its data has landed, so it need wait for nothing. */
    FERRY_OP_SIGNAL_BEHIND, /* the same, once the connection's earlier ops have landed */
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

/* A transport's end of a connection: the first member of its own struct. */
struct ferry_link {
    uint32_t longest_in_run;    /* the most bytes in a piece; 0 if it takes no runs, as unordered ones must */
    bool copies_by_kernel;      /* so one more copy within a GPU takes nothing that the others do not */
    bool lacks_atomics;         /* in the peer's GPU memory */
    bool reaches_only_gpu;      /* the peer's host memory cannot be attached */
    uint32_t multicast_sources; /* a bit for each type of memory that it can put to a multicast address */
    struct ferry_error failure;
    /* Left by progress() while ops are held up for too long; they may yet complete. The proxy clears it. */
    struct ferry_error stall;
};

/* Where a rank is, as far as transports care. */
struct ferry_locality {
    struct ferry_token node;
    int rank;                    /* for messages */
    int gpu;                     /* in that rank's numbering, or FERRY_NONE */
    char gpu_uuid[48];           /* empty without a GPU */
    struct ferry_segment sample; /* of its memory, for other nodes to try */
};

/* The latest finding that the driver holds up a copy, for the hang report. */
struct ferry_driver_delay {
    _Atomic uint64_t seen_ns, late_ns;
    _Atomic bool is_accepted; /* and not run; or else the call has not returned */
};

/* What a communicator lends to its transports. */
struct ferry_transport_host {
    int gpu; /* or FERRY_NONE */
    struct ferry_stream *stream;
    const struct ferry_backoff_config *backoff_config;
    uint64_t timeout_ns, stuck_ns;
    int copy, context; /* as in ferry_options */
    const ferry_options *options;
    struct ferry_driver_delay *delay;

    /* A network transport is started once for each NIC that the rank uses. */
    unsigned iface;     /* the place of its keys in this rank's memory */
    char nic[64];       /* that a channel has named; if empty, it is */
    unsigned nic_index; /* this one of the rank's, which are FERRY_NIC or else the nearest, going round */
    char gpu_pci[16];   /* empty without a GPU */
    int local_rank;
    const atomic_bool *aborted; /* or NULL */
};

/* What submit() returns for an op that progress() will hand back. */
enum { FERRY_IN_FLIGHT = 1 };

struct ferry_transport {
    const char *name;
    unsigned capabilities;

    /* Set-up, on the caller's thread. start() finds out by trying whether the transport works here. */
    int (*start)(const struct ferry_transport_host *host, void **state);
    void (*stop)(void *state); /* afterwards no op in flight is touched; comes before disconnect() */
    int (*reaches)(const struct ferry_locality *here, const struct ferry_locality *there);
    int (*connect)(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                   struct ferry_link **link);
    void (*disconnect)(struct ferry_link *link);
    /* Memory that fails here is staged. */
    int (*attach)(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                  const struct ferry_segment_source *segment_source, struct ferry_memory *memory);

    const struct ferry_network *network; /* in place of attach(); or NULL */

    /* The data path, on the proxy thread: none of these may wait, allocate or call CUDA. */

    /* Whether a run may follow this put or get. Only asked if the link takes runs at all. */
    bool (*takes_run)(const struct ferry_link *link, const struct ferry_op *leader, bool is_signalled);
    /* FERRY_OK if it is complete, FERRY_IN_FLIGHT, or FERRY_AGAIN if there is no room for it now. */
    int (*submit)(struct ferry_link *link, struct ferry_op *op);
    /* Starts what was submitted, and queues completed ops in any order. Returns whether bytes moved. */
    bool (*progress)(struct ferry_link *link, struct ferry_op_queue *completed);
};

enum { FERRY_MAX_TRANSPORTS = 16 };

/* Best first; NULL after the last. */
const struct ferry_transport *ferry_transport_at(int index);

/* The index of the one to try at that turn: the same, unless a network has NICs of its own here. */
int ferry_transport_in_turn(int turn);

/* The index of a name in any letter case, or a failure that lists the names. */
int ferry_transport_find(const char *name);

/* Adds a test's transport as the last choice. Call it before any communicator exists. */
void ferry_transport_register(const struct ferry_transport *transport);

/* For transports within one node; and for networks, of which only trying tells. */
int ferry_transport_same_node(const struct ferry_locality *here, const struct ferry_locality *there);
int ferry_transport_any_node(const struct ferry_locality *here, const struct ferry_locality *there);

/* [signal] Pairs with the acquire in ferry_source_acquire(): puts that completed earlier are visible. */
static inline void ferry_store_signal(const struct ferry_memory *to, uint64_t offset, uint64_t value)
{
    __atomic_store_n((uint64_t *)(to->base + offset), value, __ATOMIC_RELEASE);
}

static inline uint64_t ferry_op_pieces(const struct ferry_op *op)
{
    return op->pieces ? op->value : 1;
}

/* Of all its blocks. */
static inline uint64_t ferry_op_bytes(const struct ferry_op *op)
{
    return op->strides.blocks > 0 ? op->strides.blocks * op->bytes : op->bytes;
}

/* Carries out `bytes` of those, from number `first` on, where the CPU reaches both sides. */
void ferry_op_carry_on_cpu(const struct ferry_op *op, uint64_t first, uint64_t bytes);

extern const struct ferry_transport ferry_cuda_ipc_transport;
extern const struct ferry_transport ferry_shm_transport;
extern const struct ferry_transport ferry_verbs_transport;
extern const struct ferry_transport ferry_ucx_transport;
extern const struct ferry_transport ferry_libfabric_transport;

#endif
