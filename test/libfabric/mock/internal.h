/* The internal state and functions of the mock libfabric. One lock guards all of it. */
#ifndef FERRY_TEST_LIBFABRIC_PARTS_H
#define FERRY_TEST_LIBFABRIC_PARTS_H

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#pragma GCC visibility pop

#include "test/libfabric/mock/mock.h"
#include "test/support/nic.h"

extern struct fabric_counts counts;

int take_lock(void);
void drop_lock(const int *holding);
#define HOLD_LOCK __attribute__((cleanup(drop_lock), unused)) const int holding = take_lock()

int injected_error(const char *call);

#define BEGIN(call)                            \
    HOLD_LOCK;                                 \
    const int injected = injected_error(call); \
    if (injected != 0)                         \
    return injected

/* ---- providers.c ---- */

struct provider {
    const char *name;
    uint64_t caps, mode;
    int mr_mode;
    size_t key_bytes, iov_limit, rma_iov_limit, most_bytes;
    bool calls_cuda; /* and so injects nothing */
};

enum { INJECT_BYTES = 64, QUEUE_DEPTH = 48, MOST_PIECES = 4 };

const struct provider *provider_named(const char *name);

/* ---- objects.c ---- */

enum { KEY_BUCKETS = 1024 };

struct domain {
    struct fid_domain fid;
    struct fabric *fabric;
    const struct provider *provider;
    bool has_hmem;
    unsigned children;
    struct region *regions[KEY_BUCKETS];
    struct region *closed; /* kept, so that a stale descriptor is caught */
};

struct addresses {
    struct fid_av fid;
    struct domain *domain;
    unsigned users;
    size_t count;
    uint64_t *numbers; /* of endpoints; 0 once it is removed */
};

/* Pointers in no order. */
struct bag {
    void **items;
    size_t count, capacity;
};

void bag_add(struct bag *bag, void *item);
void *bag_take_any(struct bag *bag);

struct completions {
    struct fid_cq fid;
    struct domain *domain;
    struct endpoint *endpoint;
    struct bag done, failed; /* transfers */
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    struct addresses *addresses;
    struct completions *completions;
    struct events *events;
    uint64_t number;
    bool is_enabled;
    unsigned regions, in_flight;
    struct bag due;                              /* transfers whose next step is here */
    struct bag receives;                         /* that are posted */
    struct transfer *first_hidden, *last_hidden; /* its writes to GPU memory, until it reads some */
    struct endpoint *next;
};

/* NULL if it is closed. */
struct endpoint *endpoint_with(uint64_t number);

/* ---- memory.c ---- */

struct region {
    struct fid_mr fid;
    struct domain *domain;
    struct endpoint *endpoint;
    uint64_t base, bytes, access;
    struct gpu *gpu; /* NULL for host memory */
    enum gpu_access gpu_access;
    bool is_enabled, is_closed;
    struct region *next;
};

extern struct fi_ops_mr region_calls;

/* Memory that a transfer touches. */
struct piece {
    uint64_t address;
    size_t bytes;
    const struct region *region; /* NULL if the provider wants none */
};

/* Aborts unless the descriptor is right for it. */
struct piece own_piece(const struct endpoint *endpoint, struct iovec range, void *descriptor,
                       uint64_t access);

/* Returns false unless the key allows that. */
bool find_piece(const struct endpoint *target, struct fi_rma_iov wanted, uint64_t access,
                struct piece *piece);

void piece_read(struct piece piece, char *to);
void piece_write(struct piece piece, const char *from);

/* ---- transfers.c ---- */

extern struct fi_ops_msg message_calls;
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_cq completion_calls;

/* Its own transfers vanish, and those that have come to it fail. */
void abandon_transfers(struct endpoint *endpoint);

#endif
