/*
 * Whether this rank may map a peer's GPU memory. A driver can grant a mapping that loses its stores, as with
 * PCIe ACS or an IOMMU, so the first use of each peer proves it.
 */
#ifndef FERRY_CORE_CONNECTION_PEER_ACCESS_H
#define FERRY_CORE_CONNECTION_PEER_ACCESS_H

#include "core/state/comm.h"

/* The proofs' words in a rank's `gpu_words`: its signature, and then one for each peer to store to. */
enum { FERRY_PROOF_OFFSET = 24, FERRY_PROOF_STRIDE = 32 };

enum ferry_access_verdict {
    FERRY_ACCESS_UNPROVEN,
    FERRY_ACCESS_WORKS,
    FERRY_ACCESS_MISREADS,
    FERRY_ACCESS_LOSES_STORES,
    FERRY_ACCESS_STALLS,
};

struct ferry_peer_access {
    enum ferry_access_verdict verdict;
    struct ferry_memory words; /* the peer's. They stay, since unmapping may wait for this rank's kernels. */
};

struct ferry_connection;

/* Writes this rank's signature. */
int ferry_peer_access_prepare(ferry_comm *comm);

/* Before a connection maps that memory. Fails if the memory is on a GPU that is too far or out of reach. */
int ferry_peer_access_check(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_mem_handle *mem_handle, uint64_t deadline);

ferry_serve_fn ferry_serve_proof;

#endif
