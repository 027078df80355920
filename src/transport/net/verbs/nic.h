/* The transport's state: one port of one NIC (nic.c), and the memory that it knows (registration.c). */
#ifndef FERRY_TRANSPORT_NET_VERBS_NIC_H
#define FERRY_TRANSPORT_NET_VERBS_NIC_H

#include "transport/net/network.h"
#include "transport/net/verbs/port.h"

/* A NIC's writes to two kinds of memory take different paths, so one may pass the other. */
enum ferry_verbs_mem_kind {
    FERRY_VERBS_HOST = 1 << 0,
    FERRY_VERBS_GPU = 1 << 1,
    FERRY_VERBS_UNORDERED = 1 << 2, /* with GPU: its kernels may see a NIC's writes in any order */
};

/* Words for requests that are made only to probe or flush. Their contents mean nothing. */
struct ferry_verbs_scratch {
    uint64_t source, sink;
};

struct ferry_verbs_nic {
    struct ferry_network_state state;
    ferry_options options;
    unsigned iface;
    int gpu;
    struct ibv_context *context;
    struct ibv_device_attr limits;
    struct ferry_verbs_port port;
    struct ibv_pd *pd;
    struct ibv_cq *idle_cq; /* for passive endpoints, which complete nothing */
    struct ferry_verbs_scratch *scratch;
    struct ibv_mr *scratch_mr;

    /* How it may register GPU memory. */
    bool has_dmabuf, has_peermem;
    uint8_t gpu_mem_kind;
    struct ferry_error no_gpu_direct;

    pthread_mutex_t lock; /* guards the list */
    struct ferry_verbs_link *links;
};

/* This rank's registered memory. */
struct ferry_verbs_key {
    struct ferry_packed published; /* points to `rkey` */
    uint32_t lkey;
    struct ferry_verbs_rkey {
        uint32_t key, mem_kind;
        uint32_t atomics; /* an ibv_atomic_cap: for adds, where others may add too */
        uint32_t signals_by_atomics;
    } rkey;
    struct ibv_mr *mr;
};

/* The `key` of a peer's memory is no pointer. It has the rkey in its low half, and these fields above. */
enum { FERRY_VERBS_MEM_KIND_SHIFT = 32, FERRY_VERBS_SIGNALS_SHIFT = 40 };

static inline uint32_t ferry_verbs_remote_key(const struct ferry_memory *memory)
{
    return (uint32_t)(uintptr_t)memory->key;
}

static inline uint32_t ferry_verbs_remote_mem_kind(const struct ferry_memory *memory)
{
    return (uint8_t)((uintptr_t)memory->key >> FERRY_VERBS_MEM_KIND_SHIFT);
}

static inline bool ferry_verbs_signals_by_atomics(const struct ferry_memory *memory)
{
    return (uintptr_t)memory->key >> FERRY_VERBS_SIGNALS_SHIFT;
}

int ferry_verbs_start(const struct ferry_transport_host *host, void **state);
void ferry_verbs_destroy(void *state);

/* Logs what the NIC has reported by itself, such as a peer's bad access. */
void ferry_verbs_log_events(const struct ferry_verbs_nic *nic);

/* Finds out whether dma-buf and peer memory work. */
void ferry_verbs_try_gpu_direct(struct ferry_verbs_nic *nic, const struct ferry_transport_host *host);

/* Fails unless the NIC can read and write the host's `gpu_probe` through that registration. */
int ferry_verbs_prove_gpu_direct(const struct ferry_verbs_nic *nic, const struct ferry_transport_host *host,
                                 const struct ibv_mr *probe_mr);

/* `access` has ibv_access_flags. */
int ferry_verbs_register_host(const struct ferry_verbs_nic *nic, void *base, size_t bytes, int access,
                              struct ibv_mr **mr);

int ferry_verbs_register_memory(void *state, const struct ferry_memory *memory, void **key);
void ferry_verbs_deregister_memory(void *state, void *key);
int ferry_verbs_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory);

#endif
