/*
 * A channel's semaphore. The peer writes `arrived`, and this rank's waiters count what they have taken in
 * `consumed`. On a port channel the peer's proxy writes, and several channels may share one semaphore. On a
 * memory channel the peer's own threads add to it.
 *
 * `arrived` exists from the first open of either rank, which the control thread may have to answer without a
 * driver call. `consumed` comes with this rank's open.
 */
#ifndef FERRY_CORE_CHANNEL_SEMAPHORE_H
#define FERRY_CORE_CHANNEL_SEMAPHORE_H

#include "core/connection/connection.h"

/*
 * Each sector of a rank's `gpu_words` holds the pair of `behind` words for the signal slot of its index, the
 * word of an unrelated memory channel of kernels, and one of connection/peer_access.h.
 */
static inline size_t ferry_behind_words_offset(uint32_t index)
{
    return (size_t)index * FERRY_GPU_WORD_STRIDE;
}

static inline size_t ferry_memory_word_offset(uint32_t index)
{
    return ferry_behind_words_offset(index) + sizeof(struct ferry_pair);
}

static_assert(FERRY_PROOF_STRIDE == (int)FERRY_GPU_WORD_STRIDE &&
                  FERRY_PROOF_OFFSET >= sizeof(struct ferry_pair) + sizeof(uint64_t) &&
                  FERRY_GPU_WORDS > FERRY_MAX_RANKS + FERRY_MAX_ADDED_PEERS,
              "the proofs use the spare words");

/* What a signal slot holds. A memory channel uses only the first word. */
struct ferry_arrivals {
    struct ferry_gauge gauge;
    struct ferry_pair behind; /* when the host waits */
};

struct ferry_open_request {
    uint32_t tag;
    uint32_t sibling;  /* the channel whose semaphore this one shares, or 0 */
    uint32_t waiter;   /* a ferry_side. The sender's `behind` word is there, and ready. */
    uint32_t maps_for; /* the ferry_side of a memory channel, else 0 */
    uint32_t senders_channel;
};

/* The reply to an open that took a place in the order of opens. Any other gets an error. */
struct ferry_open_reply {
    uint32_t channel; /* the replier's */
    uint32_t closed;  /* already, so the rest is void */
    uint32_t slot;    /* of the semaphore */
    int32_t refusal;  /* a status; with a failure, there is `reason` in place of `chunk` */
    union {
        struct ferry_mem_handle chunk;
        char reason[sizeof(struct ferry_mem_handle)];
    };
};

struct ferry_semaphore {
    struct ferry_proxy_semaphore at_peer;
    int peer;
    uint32_t channels;
    enum ferry_side maps_for;       /* a memory channel's side; FERRY_SIDE_AUTO for port channels */
    struct ferry_sync_slot arrived; /* a signal slot, or a GPU word if it maps for kernels */
    struct ferry_sync_slot consumed;
    enum ferry_side waiter, peers_waiter; /* FERRY_SIDE_AUTO until known */
    const struct ferry_connection *connection;
    uint32_t peers_slot;
    bool is_quarantined; /* the peer has died, and what its GPU had queued may yet write `arrived` */
    uint64_t quarantined_until;
    struct ferry_semaphore *next;
};

/* Released semaphores whose `arrived` cannot be used again yet. Under the proxy's lock. */
struct ferry_semaphore_pool {
    struct ferry_semaphore *quarantined;
    struct ferry_semaphore *dirty, *zeroed; /* with GPU words */
    uint32_t used_gpu_words;
};

/* These are called under the proxy's lock, and make no driver call. */
int ferry_semaphore_create(ferry_comm *comm, int peer, enum ferry_side maps_for,
                           struct ferry_semaphore **semaphore);
void ferry_semaphore_unprepare(ferry_comm *comm, struct ferry_semaphore *semaphore);
void ferry_semaphore_release(ferry_comm *comm, struct ferry_semaphore *semaphore);
int ferry_semaphore_export(ferry_comm *comm, const struct ferry_semaphore *semaphore,
                           struct ferry_open_reply *reply, int *fd);
void ferry_semaphore_learn_waiter(struct ferry_semaphore *semaphore, enum ferry_side peers_waiter);

/* A dropped peer's semaphores stay in quarantine until then. FERRY_NONE ends every quarantine now. */
void ferry_semaphores_end_quarantine(ferry_comm *comm, int peer, uint64_t until);

/* Whether signals came before this rank's open. None of those goes to the `behind` word. */
bool ferry_semaphore_has_early_signals(const ferry_comm *comm, const struct ferry_semaphore *semaphore);

/* These two are called under the peer's `setup`, and do nothing the second time. */
int ferry_semaphore_prepare(ferry_comm *comm, struct ferry_semaphore *semaphore, enum ferry_side waiter,
                            uint64_t deadline);
int ferry_semaphore_connect(ferry_comm *comm, struct ferry_semaphore *semaphore,
                            struct ferry_connection *connection, const struct ferry_open_reply *reply, int fd,
                            uint64_t deadline);

/* Imports the peer's `gpu_words` again, after a suspend. */
int ferry_semaphores_resume(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

/* Zeroes the GPU words of released semaphores, for the control thread to hand out. */
int ferry_semaphores_recycle(ferry_comm *comm, uint64_t deadline);
void ferry_semaphores_free(ferry_comm *comm);

/* What a port waits on, without `failure` and `watch`, which are each channel's own. */
struct ferry_source ferry_semaphore_source(const ferry_comm *comm, const struct ferry_semaphore *semaphore);

/* The count before any signal. The two words that the peer's proxy writes start at FERRY_COUNTER_START. */
static inline uint64_t ferry_semaphore_start(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    return semaphore->maps_for ? 0 : 2 * comm->options.counter_start;
}

ferry_serve_fn ferry_serve_words;

#endif
