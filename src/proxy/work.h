/* A queue entry, from a trigger's decoding to its completion. Entries come from pools made at set-up. */
#ifndef FERRY_PROXY_WORK_H
#define FERRY_PROXY_WORK_H

#include <ferry/observe.h>

#include "transport/transport.h"

enum ferry_work_kind { FERRY_WORK_TRANSFER, FERRY_WORK_SIGNAL, FERRY_WORK_TICKET };

enum ferry_work_state {
    FERRY_WORK_NEW,
    FERRY_WORK_UNANSWERED, /* a custom trigger's ticket that waits for ferry_ticket_complete() */
    FERRY_WORK_HELD,       /* a signal or ticket that waits for everything before it */
    FERRY_WORK_IN_FLIGHT,
    FERRY_WORK_DONE,
};

struct ferry_work {
    struct ferry_op op; /* first, so that a completed op leads back here */
    struct ferry_work *next;
    struct ferry_proxy_channel *channel;
    struct ferry_mapping *to, *from;
    struct ferry_work_pool *pool;
    union {
        uint64_t amount;                           /* a signal's count, or a ticket's position */
        struct ferry_staging_initiator *initiator; /* a transfer's, or NULL */
    };
    enum ferry_work_kind kind;
    enum ferry_work_state state : 8;
    bool goes_last;  /* a transfer that starts only once those before it have arrived */
    bool by_network; /* it goes by the `network` of the channel's connection */
};

static inline void ferry_work_count(const struct ferry_work *work, ferry_amounts *amounts)
{
    if (work->kind == FERRY_WORK_TRANSFER)
        amounts->bytes += ferry_op_bytes(&work->op);
    else if (work->kind == FERRY_WORK_SIGNAL)
        amounts->signals += work->amount;
    else
        amounts->tickets++;
}

static inline void ferry_amounts_add(ferry_amounts *sum, ferry_amounts part)
{
    *sum = (ferry_amounts){sum->signals + part.signals, sum->bytes + part.bytes, sum->tickets + part.tickets};
}

/* Its pages are touched only when the backlog first grows into them. */
struct ferry_work_pool {
    struct ferry_work *all;
    struct ferry_work *freed;
    size_t ever_used, available;
};

enum { FERRY_RUN_PIECES = 255 };

struct ferry_run {
    ferry_piece pieces[FERRY_RUN_PIECES]; /* first, so that an op's pieces lead back here */
    struct ferry_run *next;
};

/* Room for the pieces of a connection's runs. It too is touched only as far as it is used. */
struct ferry_run_pool {
    struct ferry_run *all, *freed;
    size_t size, ever_used;
    size_t pieces; /* queued behind their runs' first: they count against the backlog */
};

/* Enough for that many pieces, in runs that are half full. */
int ferry_run_pool_create(size_t pieces, struct ferry_run_pool *pool);
void ferry_run_pool_destroy(struct ferry_run_pool *pool);

/* NULL if all are in use. ferry_run_free() releases it. */
static inline ferry_piece *ferry_run_alloc(struct ferry_run_pool *pool)
{
    struct ferry_run *run = pool->freed;
    if (!run)
        return pool->ever_used < pool->size ? pool->all[pool->ever_used++].pieces : NULL;
    pool->freed = run->next;
    return run->pieces;
}

static inline void ferry_run_free(struct ferry_run_pool *pool, const struct ferry_op *op)
{
    struct ferry_run *run = (struct ferry_run *)op->pieces;
    pool->pieces -= op->value - 1;
    run->next = pool->freed;
    pool->freed = run;
}

int ferry_work_pool_create(size_t size, struct ferry_work_pool *pool);
void ferry_work_pool_destroy(struct ferry_work_pool *pool);

static inline struct ferry_work *ferry_work_alloc(struct ferry_work_pool *pool)
{
    struct ferry_work *work = pool->freed;
    if (work)
        pool->freed = work->next;
    else
        work = &pool->all[pool->ever_used++];
    pool->available--;
    work->pool = pool;
    return work;
}

static inline void ferry_work_free(struct ferry_work *work)
{
    work->next = work->pool->freed;
    work->pool->freed = work;
    work->pool->available++;
}

#endif
