/*
 * The one thread that calls a network library. Such a library may wait, allocate and call CUDA, and may carry
 * out a peer's put only when it is polled. So this cannot be the proxy.
 */
#ifndef FERRY_TRANSPORT_NET_PROGRESS_THREAD_H
#define FERRY_TRANSPORT_NET_PROGRESS_THREAD_H

#include <stdalign.h>
#include <stdatomic.h>

#include "transport/transport.h"

#define FERRY_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Set-up work for the thread, inside what it concerns. Chores are done in order, and one may free itself. */
struct ferry_chore {
    void (*run)(struct ferry_chore *chore);
    struct ferry_chore *next;
};

/* Work on the data path. Once it has been rung for, the thread serves it until it has nothing left. */
struct ferry_task {
    bool (*serve)(struct ferry_task *task, bool *moved); /* returns whether it has */
    atomic_bool rung;
    bool busy;
    struct ferry_task *next_rung, *next_busy;
};

struct ferry_worker;

struct ferry_worker_calls {
    /* Polls the library. Returns whether anything moved. */
    bool (*progress)(struct ferry_worker *worker);
    /*
     * Has `events`, which it may change, become ready at the library's next work. Returns how long the thread
     * may sleep, or 0.
     */
    uint64_t (*arm)(struct ferry_worker *worker);
};

struct ferry_worker {
    pthread_t thread;
    const char *name;
    int bell; /* an eventfd */

    pthread_mutex_t lock; /* never held in a call of the library */
    pthread_cond_t answered;
    struct ferry_chore *first_chore, *last_chore;

    alignas(64) _Atomic(struct ferry_task *) rung;
    atomic_bool has_chores, sleeps;

    alignas(64) _Atomic uint64_t rounds; /* stands still while the thread is stuck */
    const struct ferry_worker_calls
        *calls; /* NULL while the library is not open; the thread's, as is the rest */
    int events; /* the library's descriptor, or -1 */
    struct ferry_task *busy;
    struct ferry_backoff backoff;
    bool ends;
};

int ferry_worker_start(struct ferry_worker *worker, const char *name,
                       const struct ferry_backoff_config *backoff_config);

/* Once its chores are done, the thread makes this last call and ends. */
void ferry_worker_end(struct ferry_worker *worker, int (*function)(void *), void *argument);

/* Does not wait for it. */
void ferry_worker_post(struct ferry_worker *worker, struct ferry_chore *chore,
                       void (*run)(struct ferry_chore *));

/*
 * Waits for the thread to make the call, and passes on how it ended. It has no deadline, so it is for the
 * service thread, and for starting the library.
 */
int ferry_worker_call(struct ferry_worker *worker, int (*function)(void *), void *argument);

/*
 * The same, but it gives up at the host's timeout or abort, and the call may then still be under way. So
 * after any failure `argument` goes to `discard`, which may be NULL, and which the thread tells if the call
 * succeeded.
 */
int ferry_worker_try(struct ferry_worker *worker, const struct ferry_transport_host *host,
                     int (*function)(void *), void (*discard)(void *argument, bool has_succeeded),
                     void *argument);

/* Takes no lock. One thread at a time rings for a task. */
void ferry_worker_ring(struct ferry_worker *worker, struct ferry_task *task);

/* The rest is for the thread. This has a task served, as a ring does. */
void ferry_worker_take_up(struct ferry_worker *worker, struct ferry_task *task);

/* Forgets a task that nobody will ring for again. */
void ferry_worker_drop(struct ferry_worker *worker, struct ferry_task *task);

/* Deals with what has arrived, and with the tasks that were rung for. */
void ferry_worker_drain(struct ferry_worker *worker);

#endif
