/*
 * The driver thread. The proxy hands it ops, which it submits in order to one stream. The stream reports
 * back through a word in pinned memory, so the proxy sees completions even while this thread is stuck.
 */
#ifndef FERRY_TRANSPORT_MAPPED_COPY_THREAD_H
#define FERRY_TRANSPORT_MAPPED_COPY_THREAD_H

#include "transport/mapped/dispatch.h"

struct ferry_copier;

/* Fails if the stream cannot store to pinned memory. */
int ferry_copier_start(const struct ferry_transport_host *host, struct ferry_copier **copier);
void ferry_copier_stop(struct ferry_copier *copier);

struct ferry_route ferry_copier_route(const struct ferry_copier *copier, bool same_gpu);
uint32_t ferry_copier_multicast_sources(const struct ferry_copier *copier);

/*
 * The rest is for the proxy thread. Returns false if the queue is full. Once an op has failed, its link's
 * later ones are skipped.
 */
bool ferry_copier_add(struct ferry_copier *copier, struct ferry_link *link, struct ferry_route route,
                      struct ferry_op *op);

/* Lets the thread see what was added. */
void ferry_copier_kick(struct ferry_copier *copier);

bool ferry_copier_has_finished(const struct ferry_copier *copier, const struct ferry_op *op);

/* For a waiting link, whose `seen` it is. While the driver is stuck, says so in `stall` now and then. */
void ferry_copier_watch(struct ferry_copier *copier, uint64_t *seen, struct ferry_outcome *stall);

#endif
