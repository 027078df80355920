/*
 * A UCP context and worker, and the one thread that calls them. UCX may wait, allocate and call CUDA, and
 * over TCP it is the target's progress that carries out a put. So this cannot be the proxy.
 */
#ifndef FERRY_TRANSPORT_UCX_WORKER_H
#define FERRY_TRANSPORT_UCX_WORKER_H

#include <stdalign.h>
#include <stdatomic.h>

#include "transport/ucx/context.h"
#include "transport/ucx/mail.h"

#define FERRY_UCX_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Set-up work for the thread, inside what it concerns. Chores are done in order, and one may free itself. */
struct ferry_ucx_chore {
    void (*run)(struct ferry_ucx_chore *chore);
    struct ferry_ucx_chore *next;
};

/* Work on the data path. Once it has been rung for, the thread serves it until it has nothing left. */
struct ferry_ucx_task {
    bool (*serve)(struct ferry_ucx_task *task, bool *moved); /* returns whether it has */
    atomic_bool rung;
    bool busy;
    struct ferry_ucx_task *next_rung, *next_busy;
};

struct ferry_ucx_worker {
    const struct ferry_transport_host *host;
    enum ferry_ucx_side side;
    struct ferry_ucx_context context;
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_bytes;
    pthread_t thread;
    int events, bell; /* UCX's descriptor, and an eventfd */

    pthread_mutex_t lock; /* never held in a call of UCX */
    pthread_cond_t answered;
    struct ferry_ucx_chore *first_chore, *last_chore;
    struct ferry_ucx_wire *wires;

    alignas(64) _Atomic(struct ferry_ucx_task *) rung;
    atomic_bool has_chores, sleeps;

    alignas(64) _Atomic uint64_t rounds; /* stands still while the thread is stuck */
    struct ferry_ucx_task *busy;         /* the thread's, as is the rest */
    bool ends;
    struct ferry_ucx_post_office office;
};

/* `host` has to outlive it. */
int ferry_ucx_worker_start(const struct ferry_transport_host *host, enum ferry_ucx_side side,
                           struct ferry_ucx_worker **worker);

/* Once its chores are done. */
void ferry_ucx_worker_destroy(struct ferry_ucx_worker *worker);

/* Does not wait for it. */
void ferry_ucx_worker_post(struct ferry_ucx_worker *worker, struct ferry_ucx_chore *chore,
                           void (*run)(struct ferry_ucx_chore *));

/* Waits for the thread to make the call, and passes on how it ended. */
int ferry_ucx_worker_call(struct ferry_ucx_worker *worker, int (*function)(void *), void *argument);

/* Takes no lock. One thread at a time rings for a task. */
void ferry_ucx_worker_ring(struct ferry_ucx_worker *worker, struct ferry_ucx_task *task);

/* On the thread: forgets a task that nobody will ring for again. */
void ferry_ucx_worker_drop(struct ferry_ucx_worker *worker, struct ferry_ucx_task *task);

/* On the thread: deals with what has arrived, and with the tasks that were rung for. */
void ferry_ucx_worker_drain(struct ferry_ucx_worker *worker);

#endif
