/*
 * The thread for requests that take a driver or a NIC, which the control thread must not wait for and the
 * application need not be there for. It is started by the first of them, and never asks a peer for anything.
 */
#ifndef FERRY_CORE_CLERK_H
#define FERRY_CORE_CLERK_H

#include "core/bootstrap/mesh.h"
#include "transport/network.h"

/* A reply that may be long. */
struct ferry_slow_reply {
    size_t bytes;
    int fd; /* given away; -1 for none */
    union {
        struct ferry_offer offer;
        struct ferry_blob blob;
        struct ferry_connect_reply {
            int32_t status; /* after a failure, the answer is the reason */
            uint32_t rail, acceptor;
            struct ferry_blob answer;
        } connected;
    };
};

/* Runs under no lock. */
typedef int ferry_slow_fn(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply);

struct ferry_clerk {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool started, stops;
    struct ferry_slow_request *first, *last; /* the first stays until it is done */
};

#define FERRY_CLERK_INITIALIZER                                                \
    {                                                                          \
        .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER \
    }

/* Copies the request. Returns FERRY_ANSWERED_LATER, or a failure. */
int ferry_clerk_take(ferry_comm *comm, ferry_slow_fn *serve, const struct ferry_message *request);

/* Waits until it has nothing left to do for the peer, or of that kind. Either may be FERRY_NONE or NULL. */
void ferry_clerk_await(ferry_comm *comm, int peer, ferry_slow_fn *kind);

/* Finishes the request in hand, and drops the rest. */
void ferry_clerk_stop(ferry_comm *comm);

#endif
