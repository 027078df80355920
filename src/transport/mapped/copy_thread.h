/*
 * The copy thread. The proxy hands it ops, which it submits in order to one stream. The stream reports
 * back through a word in pinned memory, so the proxy sees completions even while this thread is stuck.
 */
#ifndef FERRY_TRANSPORT_MAPPED_COPY_THREAD_H
#define FERRY_TRANSPORT_MAPPED_COPY_THREAD_H

#include "transport/mapped/dispatch.h"

struct ferry_copy_thread;

/* Fails if the stream cannot store to pinned memory. */
int ferry_copy_thread_start(const struct ferry_transport_host *host, struct ferry_copy_thread **thread);
void ferry_copy_thread_stop(struct ferry_copy_thread *thread);

struct ferry_copy_policy ferry_copy_thread_policy(const struct ferry_copy_thread *thread, bool same_gpu);
uint32_t ferry_copy_thread_multicast_sources(const struct ferry_copy_thread *thread);

/*
 * The rest is for the proxy thread. Returns false if the queue is full. Once an op has failed, its link's
 * later ones are skipped.
 */
bool ferry_copy_thread_add(struct ferry_copy_thread *thread, struct ferry_link *link,
                           struct ferry_copy_policy policy, struct ferry_op *op);

/* Lets the thread see what was added. */
void ferry_copy_thread_kick(struct ferry_copy_thread *thread);

bool ferry_copy_thread_has_finished(const struct ferry_copy_thread *thread, const struct ferry_op *op);

/* Call it while a link waits. If the driver is stuck, it sets `stall` periodically. `seen` is the link's. */
void ferry_copy_thread_watch(struct ferry_copy_thread *thread, uint64_t *seen, struct ferry_error *stall);

#endif
