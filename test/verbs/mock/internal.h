/* The internal state and functions of the mock libibverbs. */
#ifndef FERRY_TEST_VERBS_PARTS_H
#define FERRY_TEST_VERBS_PARTS_H

#include "test/support/nic.h"
#include "test/verbs/mock/mock.h"

/* The header hides these functions behind macros. */
#undef ibv_query_port
#undef ibv_reg_mr

#define EXPORTED __attribute__((visibility("default")))

/* One lock guards everything. */
extern pthread_mutex_t lock;
extern struct verbs_counts counts;

static inline void unlock_at_exit(const int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

/* Until the function returns. */
#define HOLD_LOCK \
    __attribute__((cleanup(unlock_at_exit), unused)) const int holding = pthread_mutex_lock(&lock)

/* Sets errno, and returns NULL. */
void *refuse(int error);

/* ---- Devices (devices.c) ---- */

enum { MOST_PORTS = 4, MOST_GIDS = 16, MOST_PKEYS = 4, MOST_READS = 8, MOST_REQUESTS = 8192 };

struct device {
    struct ibv_context context;
    struct ibv_device identity;
    bool is_roce, peermem, orders_gpu;
    enum gpu_access gpu_access;
    uint8_t ports;
    enum ibv_port_state states[MOST_PORTS];
    struct ibv_gid_entry gids[MOST_GIDS];
    int gid_errors[MOST_GIDS];
    uint16_t lid, pkeys[MOST_PKEYS];
    enum ibv_mtu mtu;
    uint8_t speed;
    enum ibv_atomic_cap atomics;
    uint64_t network, most_bytes, most_inline, lockable, dmabuf, fail_posts, steps;
    uint32_t vendor;
    uint64_t locked, posts;
    unsigned children;
};

static inline struct device *device_of(struct ibv_context *context)
{
    return (struct device *)context;
}

/* ---- Memory (memory.c) ---- */

struct domain {
    struct ibv_pd pd;
    unsigned children;
};

struct region {
    struct ibv_mr mr;
    int access;
    struct gpu *gpu; /* NULL for host memory */
};

/* NULL unless the key is of that domain and kind, and covers the range with those rights. */
struct region *region_find(const struct ibv_pd *pd, uint32_t key, bool remote, uint64_t address,
                           uint64_t bytes, int access);
void region_read(const struct region *region, uint64_t address, void *to, size_t bytes);
void region_write(const struct region *region, uint64_t address, const void *from, size_t bytes);
uint64_t region_add(const struct region *region, uint64_t address, uint64_t value);

/* ---- Queues (queue_pairs.c, queues.c), and what happens to requests (requests.c, writes.c) ---- */

struct completions {
    struct ibv_cq cq;
    struct completion {
        struct ibv_wc wc;
        struct queue_pair *pair;
        uint64_t frees; /* the pair's requests up to this number */
    } * ring;
    uint64_t made, polled;
    struct queue_pair *senders;
    unsigned users;
};

struct request {
    struct ibv_send_wr work;
    struct ibv_sge piece;
    void *inlined;
    enum ibv_wc_status status;
    unsigned unseen; /* packets for host memory that are not visible yet */
    bool is_open;    /* a read or an add that has started, and not been answered */
};

enum place { PEERS_HOST, PEERS_GPU, OWN_GPU, PLACES };

/* Packets of a write that are not visible yet. */
struct held {
    struct held *older, *newer;
    const struct ibv_pd *pd;
    uint32_t key;
    enum place place;
    bool has_overtaken;
    uint64_t request, address, bytes;
    unsigned char data[];
};

struct held_queue {
    struct held *oldest, *newest;
};

struct queue_pair {
    struct ibv_qp qp;
    struct ibv_qp_attr attributes;
    struct queue_pair *next, *next_sender;
    bool signals_all, is_lost, has_event;
    unsigned unacknowledged;

    /* Requests are numbered from 0, and pass these marks in turn. */
    struct request *ring;
    uint64_t posted, started, completed, freed;
    unsigned open;
    uint64_t gives_up_at;                    /* while packets get no answer */
    struct held_queue packets, held[PLACES]; /* in the network; past the NIC */
    uint64_t held_bytes;
    unsigned seed;
    bool shows_early_word; /* one that has overtaken a packet, so it may be a flag without its data */
    uint64_t next_pause_ns;
};

extern struct queue_pair *queue_pairs;

static inline struct request *request_at(const struct queue_pair *pair, uint64_t number)
{
    return &pair->ring[number % pair->attributes.cap.max_send_wr];
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused);
int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions);

/* Ends the oldest request. */
void complete(struct queue_pair *pair, enum ibv_wc_status status);

/* Advances the queue pair by one step. Returns false if no step is possible. */
bool advance_requests(struct queue_pair *pair);

uint64_t now_ns(void);

/* Seeded, and the same for every pair. */
bool coin_flip(struct queue_pair *pair);

/* Queues a packet, and returns the buffer for its bytes. */
void *hold(struct queue_pair *pair, enum place place, const struct region *region, uint64_t address,
           uint64_t bytes, uint64_t request);

/* Lets some packet arrive, unless all of the requests before that number have. */
bool arrive(struct queue_pair *pair, uint64_t before);

/* Makes visible one write that has arrived. Returns false if there is none. */
bool make_visible(struct queue_pair *pair, enum place place);

/* Takes one step towards making every write visible. */
bool make_any_visible(struct queue_pair *pair);

/* Makes visible every write that has been sent. */
void drain_writes(struct queue_pair *pair);

#endif
