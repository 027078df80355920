/* Registered memory: this rank's, and a peer's as a link knows it. */
#ifndef FERRY_TRANSPORT_NET_OFI_KEYS_H
#define FERRY_TRANSPORT_NET_OFI_KEYS_H

#include "transport/net/network.h"
#include "transport/net/ofi/iface.h"

/* It is published as it stands. */
struct ferry_ofi_peer_key {
    uint64_t key;
    uint64_t origin; /* the address in the owner's process that RMA calls 0 */
    struct ferry_token grant;
    uint64_t is_on_gpu;
};

struct ferry_ofi_own_key {
    struct ferry_ofi_iface *iface;
    struct ferry_ofi_mr mr;
    struct ferry_grant grant; /* listed, if it is host memory */
    struct ferry_ofi_peer_key published;
};

/* These are the calls of the network's table. */
int ferry_ofi_register_memory(void *state, const struct ferry_memory *memory, void **key);
void ferry_ofi_deregister_memory(void *state, void *key);
int ferry_ofi_publish(void *state, void *key, struct ferry_blob *blob);

/* For free(). */
int ferry_ofi_peer_key_create(const struct ferry_blob *blob, struct ferry_ofi_peer_key **key);

#endif
