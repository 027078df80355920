/*
 * The control thread reads the control sockets and answers peers' requests. It is borrowed from the process's
 * thread pool while the sockets are busy, so it is not always the same thread.
 */
#ifndef FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H
#define FERRY_CORE_BOOTSTRAP_CONTROL_THREAD_H

#include "core/bootstrap/oob_private.h"

int ferry_control_thread_start(struct ferry_oob *oob);

/* Hangs up on all peers, and waits until the deadline for what was sent to arrive. */
void ferry_control_thread_stop(struct ferry_oob *oob, uint64_t deadline);

/* For the listeners from `first` on. Called with the lock held. */
int ferry_control_thread_watch_listeners(struct ferry_oob *oob, int first);

/* ---- serving.c ---- */

struct ferry_serving {
    struct ferry_oob *oob;
    struct ferry_message_queue requests; /* not served yet */
    struct ferry_message_queue deferred; /* to be served again at `retry_at` */
    uint64_t retry_at;
};

/* Called without the lock. */
void ferry_serving_answer(struct ferry_serving *serving);

/* Drops the peer's deferred requests. */
void ferry_serving_forget(struct ferry_serving *serving, int peer);

#endif
