/* Registered memory: this rank's, and a peer's as a link knows it. */
#ifndef FERRY_TRANSPORT_NET_UCX_KEYS_H
#define FERRY_TRANSPORT_NET_UCX_KEYS_H

#include "transport/net/network.h"
#include "transport/net/ucx/worker.h"

struct ferry_ucx_own_key {
    struct ferry_ucx_worker *worker;
    ucp_mem_h handle;
    void *packed;
    size_t packed_bytes;
    struct ferry_grant grant; /* listed, if it is host memory */
};

int ferry_ucx_register(struct ferry_ucx_worker *worker, const struct ferry_memory *memory,
                       struct ferry_ucx_own_key **key);
void ferry_ucx_deregister(struct ferry_ucx_own_key *key);
bool ferry_ucx_does_adds(const struct ferry_ucx_worker *worker);
int ferry_ucx_publish(const struct ferry_ucx_own_key *key, struct ferry_blob *blob);

/* Each worker that uses it unpacks it by itself, when it first does. So attaching waits for neither. */
struct ferry_ucx_peer_key {
    enum ferry_ucx_side side;
    bool takes_adds;
    struct ferry_token grant; /* its key, for letters */
    atomic_uint users;
    struct ferry_ucx_unpacked {
        struct ferry_deferred_call ending;
        struct ferry_ucx_peer_key *key;
        ucp_rkey_h handle;
    } unpacked[FERRY_UCX_SIDES];
    unsigned char packed[];
};

int ferry_ucx_peer_key_create(const struct ferry_blob *blob, struct ferry_ucx_peer_key **key);

/* The GPU's worker may be NULL. */
void ferry_ucx_peer_key_destroy(struct ferry_ucx_peer_key *key,
                                struct ferry_ucx_worker *const workers[FERRY_UCX_SIDES]);

#endif
