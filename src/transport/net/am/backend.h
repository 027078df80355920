/*
 * A network transport on Ferry's active messages. This folder does all that network.h asks for: the progress
 * thread, the handshake and probe of a link, keys, batches, acks and teardown. A back end only moves bytes.
 *
 * To add one:
 *   1. Fill in a struct ferry_am_backend. Seven functions are required: open, close, progress, arm, open_ep,
 *      close_ep and send. Pass each message that arrives to ferry_am_receive().
 *   2. Define a struct ferry_transport with FERRY_AM_CALLS, whose start() calls ferry_am_start(), and list it
 *      as transport.h says.
 * test/fuzz/am.c has a minimal back end, and tcp/ a whole one. The functions of a back end are called only on
 * the progress thread.
 */
#ifndef FERRY_TRANSPORT_NET_AM_BACKEND_H
#define FERRY_TRANSPORT_NET_AM_BACKEND_H

#include "transport/net/am/key_table.h"
#include "transport/net/am/protocol.h"
#include "transport/net/network.h"
#include "transport/net/progress_thread.h"

/* The second exists only where GPU memory has a thread of its own, so that a stuck driver delays no signal.
 */
enum ferry_am_side { FERRY_AM_HOST, FERRY_AM_GPU, FERRY_AM_SIDES };

/* What the two ends of a link tell each other about their back ends. */
struct ferry_am_traits {
    char name[80];           /* "UCX 1.13". The ends must agree on it, and it begins error messages. */
    uint32_t address_format; /* the ends must agree on this too */
    uint32_t max_payload;    /* of one message; at least the back end's `packed_bytes` */
    uint16_t has_rma;        /* a link uses RMA if both ends have it */
    uint16_t needs_wakeup;   /* RMA does not wake the progress thread, so every batch brings a message */
};

/* The transport on one NIC. The back end's open() fills in the first group. */
struct ferry_am_iface {
    struct ferry_network_state state;
    struct ferry_am_traits traits;
    bool does_adds;     /* to host memory; otherwise the owner's proxy does them */
    bool stays_on_node; /* it reaches no other */
    uint32_t gpu_types; /* a bit for each ferry_memory_type of GPU memory that it registers */
    struct ferry_error
        not_direct; /* why there are none; open() leaves GPU memory alone if it finds this set */

    const struct ferry_am_backend *backend;
    const void *argument; /* of ferry_am_start(), for open() */
    struct ferry_transport_host host;
    struct ferry_am_ctx *ctxs[FERRY_AM_SIDES];
    uint64_t probe_word; /* a peer reads it to test a new link */
    struct ferry_am_mr *probe_mr;
    struct ferry_blob conn_info;
};

/* A progress thread and the library objects that it owns. The back end's struct begins with it. */
struct ferry_am_ctx {
    struct ferry_progress_thread thread;
    struct ferry_am_iface *iface;
    enum ferry_am_side side;

    /* open() fills in these. */
    const char *nic; /* for error messages */
    const void *address;
    size_t address_bytes;
    uint64_t max_rma_bytes, max_rma_segments; /* in one call of rma() */
    bool calls_cuda;                          /* so a stuck driver may hold the thread */
    bool keeps_eps;                           /* an endpoint stays open when its last user has gone */

    pthread_mutex_t eps_lock; /* guards the list, and the endpoints' `users` */
    struct ferry_am_ep *eps;
    struct ferry_am_txq *txqs;
    struct ferry_am_txq
        *draining; /* these have lost their links, but the back end still has their requests */
    bool is_stopped;
    uint64_t refused; /* messages */
    struct ferry_key_table keys;
};

/*
 * The path from a context to one at a peer, shared by all links between them in both directions. The back
 * end's struct begins with it.
 */
struct ferry_am_ep {
    struct ferry_am_ctx *ctx;
    int rank;
    const void *address;
    size_t address_bytes;

    struct ferry_am_ep *next;
    unsigned users;
    struct ferry_deferred_call opening, closing;
    bool is_open;
    struct ferry_error failure;
    atomic_bool has_failed;   /* the same, for other threads */
    atomic_bool is_probed;    /* a link has had an answer over it */
    atomic_bool is_silent;    /* the peer has left a STOP unanswered, and sent nothing since */
    _Atomic uint64_t lost_ns; /* when the peer was found to have exited or hung up; or 0 */
};

/* This rank's registered memory. */
struct ferry_am_mr {
    struct ferry_packed published;
    struct ferry_key_memory memory;
    struct ferry_am_ctx *ctx;
    bool is_on_gpu;
    void *handle;       /* the back end's, for deregister_memory(); NULL if there is nothing to undo */
    void *local_handle; /* the back end's, for segments in this memory */
};

/* A peer's registered memory, as one link knows it. */
struct ferry_am_rkey {
    struct ferry_am_rkey_header {
        struct ferry_token key;
        uint32_t side; /* of the peer's context that has it */
        uint16_t is_on_gpu, takes_adds;
    } header;
    atomic_uint users;
    struct ferry_am_rkey_use {
        struct ferry_deferred_call release;
        struct ferry_am_rkey *rkey;
        struct ferry_am_ctx *ctx;
        void *handle; /* the back end's, if it unpacks the key on first use */
    } uses[FERRY_AM_SIDES];
    unsigned char packed[]; /* what the peer's register_memory() appended */
};

struct ferry_am_segment {
    char *local;
    void *local_handle; /* may be NULL */
    uint64_t remote, bytes;
};

enum { FERRY_AM_MAX_SEGMENTS = 4 };

struct ferry_am_rma {
    /* An ADD comes only where small ops are not packed. A FLUSH completes once earlier writes have arrived.
     */
    enum ferry_rma_kind { FERRY_RMA_PUT, FERRY_RMA_GET, FERRY_RMA_ADD, FERRY_RMA_FLUSH } kind;
    bool is_on_gpu; /* this rank's side */
    struct ferry_am_rkey *rkey;
    size_t count;
    struct ferry_am_segment segments[FERRY_AM_MAX_SEGMENTS];
};

/* A send or RMA call in flight. */
struct ferry_am_request {
    void *backend[8]; /* the back end's to use */
    struct ferry_am_batch *batch;
};

struct ferry_am_backend {
    size_t ctx_bytes, ep_bytes;               /* of its structs, which start as zeros */
    const char *thread_names[FERRY_AM_SIDES]; /* a second name asks for a second context */
    const char *mismatch_advice;              /* for ends whose traits differ in `name` */
    uint32_t packed_bytes;                    /* the most payload in a PACKED message */
    uint32_t min_rkey_bytes;
    bool packs_beside_rma; /* small ops go in messages even with RMA, which may tear words or lack atomics */
    bool is_ordered; /* it has no RMA, never lacks room, and keeps the order: that gives FERRY_CAP_ORDERED */

    /* close() follows even an open() that has failed. */
    int (*open)(struct ferry_am_ctx *ctx);
    void (*close)(struct ferry_am_ctx *ctx);
    struct ferry_progress_ops polling; /* progress and arm. Their `thread` is the start of the context. */

    /*
     * Both ranks open an endpoint, in either order. Unless the back end is connectionless, it loses no
     * message without failing the endpoint, and close_ep() ends the endpoint's requests and stops the peer's
     * RMA.
     */
    int (*open_ep)(struct ferry_am_ep *ep);
    void (*close_ep)(struct ferry_am_ep *ep);

    /*
     * Returns FERRY_OK if it is done with the memory, FERRY_IN_FLIGHT if it will complete the request,
     * FERRY_AGAIN for lack of room, or a failure with the library's words as its reason. A PACKED message's
     * header lies directly before its payload, in the same registered memory.
     *
     * Without a request, it copies the header and reports no completion. If such a message has a payload,
     * that lies in the memory which the header's `key` names, and FERRY_AGAIN would lose it.
     */
    int (*send)(struct ferry_am_ep *ep, const struct ferry_am_header *header, struct ferry_am_segment payload,
                struct ferry_am_request *request);

    /*
     * The rest is optional. These two are for a back end whose address does not suffice to reach it. For each
     * link, the target's listen() may append an offer, which the poster's connect() gets. Neither may block.
     */
    int (*listen)(struct ferry_am_ep *ep, struct ferry_blob *offer);
    int (*connect)(struct ferry_am_ep *ep, struct ferry_packed offer);

    /* These are for RMA, and rma() returns as send() does. */
    int (*rma)(struct ferry_am_ep *ep, const struct ferry_am_rma *rma, struct ferry_am_request *request);
    /* Appends the memory's remote key to `rkey`. That is NULL for a txq's own buffers, which peers never
     * reach. */
    int (*register_memory)(struct ferry_am_mr *mr, struct ferry_blob *rkey);
    void (*deregister_memory)(struct ferry_am_mr *mr);
    void (*release_rkey)(void *handle);

    /*
     * A back end that has this is connectionless: it may lose messages, and can neither take back a request
     * nor shut out one peer. So messages are resent, and a link ends with a STOP and a FIN. It must have RMA.
     * After this call nothing arrives and no request completes.
     */
    void (*shut_down)(struct ferry_am_ctx *ctx);
};

/* ---- What a back end calls ---- */

int ferry_am_start(const struct ferry_am_backend *backend, const struct ferry_transport_host *host,
                   const void *argument, void **state);

/* For open(): fails if the GPU's memory should be staged, and otherwise binds this thread to the GPU. */
int ferry_am_use_gpu(const struct ferry_transport_host *host);

/* Nothing need be aligned or trusted. A message that the back end has found malformed has no `header_bytes`.
 */
void ferry_am_receive(struct ferry_am_ctx *ctx, const void *header, size_t header_bytes, const void *payload,
                      size_t bytes);

/*
 * Where the payload of a PUT or DATA belongs, or NULL if it is to be discarded. The answer holds until the
 * back end returns to the thread's loop. A back end that has put it all there passes a `payload` of NULL
 * above.
 */
char *ferry_am_locate(struct ferry_am_ctx *ctx, const struct ferry_am_header *header, size_t bytes);

/* These two take the reason for a failure from ferry_last_error(). */
void ferry_am_complete(struct ferry_am_request *request, int status);
void ferry_am_ep_fail(struct ferry_am_ep *ep, int status);

/* ---- The slots of struct ferry_transport, which all back ends share ---- */

void ferry_am_stop(void *state);
int ferry_am_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                     struct ferry_link **link);
int ferry_am_submit(struct ferry_link *link, struct ferry_op *op);
bool ferry_am_takes_run(const struct ferry_link *link, const struct ferry_op *leader, bool is_signalled);
bool ferry_am_progress(struct ferry_link *link, struct ferry_op_queue *completed);
extern const struct ferry_network ferry_am_network;

#define FERRY_AM_CALLS                                                             \
    .stop = ferry_am_stop, .connect = ferry_am_connect, .submit = ferry_am_submit, \
    .takes_run = ferry_am_takes_run, .progress = ferry_am_progress, .network = &ferry_am_network

#endif
