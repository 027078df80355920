/* Registering this rank's memory with its ifaces, and giving the keys to peers. */
#ifndef FERRY_CORE_CONNECTION_KEYS_H
#define FERRY_CORE_CONNECTION_KEYS_H

#include "core/connection/connection.h"

struct ferry_key_request {
    uint32_t iface;
    uint32_t region; /* or 0 for a buffer, which has these: */
    uint32_t type, padding;
    uint64_t serial;
};

/* Registers this rank's memory, unless that has been tried. Under `registering`, as are the next two. */
int ferry_keys_add(ferry_comm *comm, const struct ferry_iface *iface, struct ferry_memory *memory);

/* Registers it with every iface that posts. Sets a bit in `missing` for each that refuses it. */
int ferry_keys_add_for_posting(ferry_comm *comm, struct ferry_memory *memory, uint32_t *missing);

/* Makes the iface one that posts, by registering all regions with it. `missing` is as above. */
int ferry_keys_add_regions(ferry_comm *comm, struct ferry_iface *iface, uint32_t *missing);

/* Whether the iface has a key to every region. */
bool ferry_keys_cover_regions(const ferry_comm *comm, const struct ferry_iface *iface);

/* Why the memory has no key, or NULL. Under the proxy's lock. */
const char *ferry_keys_refusal(const struct ferry_memory *memory, unsigned iface);

/* Under `registering`: has the service thread deregister memory that no op uses. */
void ferry_keys_withdraw(ferry_comm *comm, struct ferry_memory *memory);

/* Waits until the withdrawn memory is deregistered. Under no lock. */
int ferry_keys_settle(ferry_comm *comm, uint64_t deadline);

/* Deregisters and releases memory that nobody can find any more. A library that hangs keeps it. */
void ferry_keys_release(ferry_comm *comm, struct ferry_memory *memory);

/* Deregisters one of Ferry's buffers that peers have keys to, or with NULL all of them. */
void ferry_keys_forget_buffer(ferry_comm *comm, const struct ferry_buffer *buffer);

ferry_service_fn ferry_serve_key;

#endif
