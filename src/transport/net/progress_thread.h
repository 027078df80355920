/*
 * The one thread that calls a network library. Such a library may wait, allocate and call CUDA, and may apply
 * a peer's put only when it is polled. So this cannot be the proxy.
 */
#ifndef FERRY_TRANSPORT_NET_PROGRESS_THREAD_H
#define FERRY_TRANSPORT_NET_PROGRESS_THREAD_H

#include <stdalign.h>
#include <stdatomic.h>

#include "transport/transport.h"

#define FERRY_CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Set-up work, embedded in the object that it concerns. Calls run in order, and one may free itself. */
struct ferry_deferred_call {
    void (*run)(struct ferry_deferred_call *deferred);
    struct ferry_deferred_call *next;
};

/*
 * Work on the data path. After a notification, the thread calls it in every round, until it has returned
 * false for a while. Meanwhile `notified` stays set, so that further notifications cost no write to a shared
 * line.
 */
struct ferry_progress_cb {
    atomic_bool notified;
    struct ferry_progress_cb *next_notified;

    alignas(64) bool (*serve)(struct ferry_progress_cb *callback, bool *moved);
    bool busy;
    bool is_held; /* the thread has taken the notification, and has yet to clear `notified` */
    unsigned idle_rounds;
    struct ferry_progress_cb *next_busy;
};

struct ferry_progress_thread;

struct ferry_progress_ops {
    /* Polls the library. Returns whether anything moved. */
    bool (*progress)(struct ferry_progress_thread *thread);
    /*
     * Makes `events`, which it may change, become ready when the library next has work. Returns how long the
     * thread may sleep, or 0.
     */
    uint64_t (*arm)(struct ferry_progress_thread *thread);
};

struct ferry_progress_thread {
    pthread_t thread;
    const char *name;
    int wakeup_fd; /* an eventfd */

    pthread_mutex_t lock; /* never held in a call of the library */
    pthread_cond_t answered;
    struct ferry_deferred_call *first_call, *last_call;

    alignas(64) _Atomic(struct ferry_progress_cb *) notified;
    atomic_bool has_calls, sleeps;

    alignas(64) _Atomic uint64_t rounds; /* stands still while the thread is stuck */
    /* Only the thread uses the rest. */
    const struct ferry_progress_ops *ops; /* NULL while the library is not open */
    int events;                           /* the library's descriptor, or -1 */
    struct ferry_progress_cb *busy;
    struct ferry_backoff backoff;
    bool ends;
};

int ferry_progress_start(struct ferry_progress_thread *thread, const char *name,
                         const struct ferry_backoff_config *backoff_config);

/* After the deferred calls, the thread makes this last call and ends. */
void ferry_progress_end(struct ferry_progress_thread *thread, int (*function)(void *), void *argument);

/* Queues a call, and does not wait for it. */
void ferry_progress_defer(struct ferry_progress_thread *thread, struct ferry_deferred_call *deferred,
                          void (*run)(struct ferry_deferred_call *));

/*
 * Waits for the thread to make the call, and returns its status. It has no deadline, so it is for the
 * service thread, for starting the library, and for a back end that never blocks.
 */
int ferry_progress_call(struct ferry_progress_thread *thread, int (*function)(void *), void *argument);

/*
 * The same, but it gives up at the host's timeout or abort, and the call may then still be under way. So
 * after any failure `discard` gets `argument`, and learns whether the call succeeded in the end.
 */
int ferry_progress_try(struct ferry_progress_thread *thread, const struct ferry_transport_host *host,
                       int (*function)(void *), void (*discard)(void *argument, bool has_succeeded),
                       void *argument);

/*
 * Takes no lock. Only one thread at a time may notify a given callback. The store that announces the work,
 * and the callback's load of it, must be sequentially consistent.
 */
void ferry_progress_notify(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback);

/* The rest is for the progress thread itself. This has the effect of a notification. */
void ferry_progress_activate(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback);

/* Forgets a callback that nobody will notify again. */
void ferry_progress_remove(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback);

/* Polls the library and serves the callbacks until nothing moves. */
void ferry_progress_drain(struct ferry_progress_thread *thread);

#endif
