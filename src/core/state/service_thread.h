/*
 * The thread for requests that take a driver or a NIC, which the control thread must not wait for and the
 * application need not be there for. It starts on demand, ends when idle, and never asks a peer for anything.
 * It also makes this rank's calls that tear down a network's objects. Those can hang in the library, and
 * cannot be taken back, so the application's thread waits for the service thread instead, with a deadline.
 */
#ifndef FERRY_CORE_STATE_SERVICE_THREAD_H
#define FERRY_CORE_STATE_SERVICE_THREAD_H

#include "core/state/requests.h"
#include "transport/net/network.h"

/* A reply that may be long. */
struct ferry_service_reply {
    size_t bytes;
    int fd; /* given away; -1 for none */
    union {
        struct ferry_mem_handle mem_handle;
        struct ferry_segment segment;
        struct ferry_blob blob;
        struct ferry_connect_reply {
            int32_t status; /* after a failure, the answer is the reason */
            uint32_t iface, passive_ep;
            uint32_t has_two_nics; /* its own choice is on another rail than the poster's NIC */
            struct ferry_blob answer;
        } connected;
    };
};

struct ferry_service_thread {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* if `has_cond` */
    pthread_t thread;
    bool has_cond, is_running, is_closed, stops;
    struct ferry_service_request *first, *last; /* the first stays until it is done */
    uint64_t last_serial, first_since_ns;
};

/* Copies a peer's request. Returns FERRY_ANSWERED_LATER, or a failure. */
int ferry_service_take(ferry_comm *comm, ferry_service_fn *serve, const struct ferry_message *request);

/* The same for this rank's own work, which cannot be refused: in a shortage the caller does it. */
void ferry_service_post(ferry_comm *comm, ferry_service_fn *serve, int peer, const void *data, size_t bytes);

/* Waits for what it has now for the peer, or of that kind. Either may be FERRY_NONE or NULL. */
void ferry_service_await(ferry_comm *comm, int peer, ferry_service_fn *kind);
int ferry_service_await_by(ferry_comm *comm, int peer, ferry_service_fn *kind, uint64_t deadline);

/*
 * Waits for all that it has now, for a caller that cannot come back. It gives up once a single request has
 * taken a whole deadline, and at least five seconds.
 */
int ferry_service_drain(ferry_comm *comm);

/* Drops the peers' requests, except for the one in hand, and takes no more of them. */
void ferry_service_close(ferry_comm *comm);

/* It has been closed and drained. */
void ferry_service_stop(ferry_comm *comm);

#endif
