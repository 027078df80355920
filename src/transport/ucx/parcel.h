/*
 * Many small puts as one active message. Over TCP, UCX spends a system call on each put and another on its
 * acknowledgement, and the target's CPU does the copy either way.
 */
#ifndef FERRY_TRANSPORT_UCX_PARCEL_H
#define FERRY_TRANSPORT_UCX_PARCEL_H

#include "transport/ucx/library.h"

enum { FERRY_UCX_PARCEL_BYTES = 32 << 10, FERRY_UCX_SMALL_PUT = 1 << 10 };

struct ferry_ucx_parcel {
    size_t bytes;
    unsigned char data[FERRY_UCX_PARCEL_BYTES];
};

/* Returns false if the put is not small, or there is no room. */
bool ferry_ucx_parcel_add(struct ferry_ucx_parcel *parcel, uint64_t to, const void *from, uint64_t bytes);

/* The parcel is UCX's until the request ends. */
ucs_status_ptr_t ferry_ucx_parcel_send(const struct ferry_ucx_parcel *parcel, ucp_ep_h endpoint);

/* From now on the worker's progress unpacks those that arrive. */
ucs_status_t ferry_ucx_parcel_expect(ucp_worker_h worker);

#endif
