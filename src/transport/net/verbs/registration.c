/* Registering host and GPU memory. None gets relaxed ordering, since any word of it may be a flag. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/rounding.h"
#include "base/text.h"
#include "transport/net/gpu_probe.h"
#include "transport/net/topology.h"
#include "transport/net/verbs/link.h"

static int fail_to_register(const struct ferry_verbs_nic *nic, size_t bytes, const char *how)
{
    const int error = errno;
    char what[96];
    snprintf(what, sizeof(what), "register %zu bytes %s", bytes, how);
    return ferry_ibv_fail(nic->port.name, what, error);
}

int ferry_verbs_register_host(const struct ferry_verbs_nic *nic, void *base, size_t bytes, int access,
                              struct ibv_mr **mr)
{
    *mr = ferry_ibv.reg_mr(nic->pd, base, bytes, access);
    return *mr ? FERRY_OK : fail_to_register(nic, bytes, "of host memory");
}

/* ---- GPU memory ---- */

static int register_dmabuf(const struct ferry_verbs_nic *nic, char *base, size_t bytes, int access,
                           struct ibv_mr **mr)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t lead = (uintptr_t)base % page;
    int fd = -1;
    int status = ferry_gpu_export_dmabuf(nic->gpu, base - lead, ferry_round_up(lead + bytes, page), &fd);
    if (status != FERRY_OK)
        return status;
    *mr = ferry_ibv.reg_dmabuf_mr(nic->pd, lead, bytes, (uintptr_t)base, fd, access);
    status = *mr ? FERRY_OK : fail_to_register(nic, bytes, "by dma-buf");
    close(fd);
    return status;
}

static int register_peermem(const struct ferry_verbs_nic *nic, char *base, size_t bytes, int access,
                            struct ibv_mr **mr)
{
    *mr = ferry_ibv.reg_mr(nic->pd, base, bytes, access);
    return *mr ? FERRY_OK : fail_to_register(nic, bytes, "as peer memory (is nvidia_peermem loaded?)");
}

static int register_gpu(const struct ferry_verbs_nic *nic, const struct ferry_memory *memory, int access,
                        struct ibv_mr **mr)
{
    char first_reason[FERRY_REASON_BYTES] = "";
    if (memory->type == FERRY_TYPE_MANAGED)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a NIC cannot reach managed memory");
    if (!nic->has_dmabuf && !nic->has_peermem)
        return ferry_error_raise(&nic->no_gpu_direct);
    if (memory->type == FERRY_TYPE_PLAIN)
        ferry_gpu_finish_copies_in(nic->gpu, memory->base);
    if (nic->has_dmabuf) {
        const int status = register_dmabuf(nic, memory->base, memory->bytes, access, mr);
        if (status == FERRY_OK || !nic->has_peermem)
            return status;
        ferry_append(first_reason, sizeof(first_reason), "%s; ", ferry_last_error());
    }
    const int status = register_peermem(nic, memory->base, memory->bytes, access, mr);
    return status == FERRY_OK ? status : ferry_fail(status, "%s%s", first_reason, ferry_last_error());
}

/* A NIC that knows dma-buf rejects the bad descriptor, and any other rejects the call. */
static bool takes_dmabuf(const struct ferry_verbs_nic *nic)
{
    if (!ferry_ibv.reg_dmabuf_mr)
        return false;
    struct ibv_mr *mr = ferry_ibv.reg_dmabuf_mr(nic->pd, 0, 1, 0, -1, 0);
    if (mr)
        ferry_ibv.dereg_mr(mr);
    return mr || (errno != EOPNOTSUPP && errno != EPROTONOSUPPORT);
}

typedef int register_fn(const struct ferry_verbs_nic *nic, char *base, size_t bytes, int access,
                        struct ibv_mr **mr);

/* Returns whether the way works. If not, it adds the reason to the NIC's. */
static bool prove_way(struct ferry_verbs_nic *nic, const struct ferry_transport_host *host, register_fn *way)
{
    char *reasons = nic->no_gpu_direct.reason;
    struct ibv_mr *mr = NULL;
    int status = way(nic, (char *)host->gpu_probe, sizeof(*host->gpu_probe),
                     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, &mr);
    if (mr) {
        status = ferry_verbs_prove_gpu_direct(nic, host, mr);
        ferry_ibv.dereg_mr(mr);
    }
    if (status != FERRY_OK && !strstr(reasons, ferry_last_error()))
        ferry_append(reasons, FERRY_REASON_BYTES, "%s%s", reasons[0] ? "; " : "", ferry_last_error());
    return status == FERRY_OK;
}

/* Both ways lead over one PCIe path, so peer memory needs no proof of its own where dma-buf works. */
static void prove_ways(struct ferry_verbs_nic *nic, const struct ferry_transport_host *host)
{
    nic->has_dmabuf = nic->has_dmabuf && prove_way(nic, host, register_dmabuf);
    nic->has_peermem = nic->has_peermem && (nic->has_dmabuf || prove_way(nic, host, register_peermem));
    nic->no_gpu_direct.status = nic->has_dmabuf || nic->has_peermem ? FERRY_OK : FERRY_ERR_UNSUPPORTED;
}

void ferry_verbs_try_gpu_direct(struct ferry_verbs_nic *nic, const struct ferry_transport_host *host)
{
    const int64_t setting = nic->options.gpu_direct;
    const struct ferry_gpu_rdma gpu =
        nic->gpu >= 0 ? ferry_gpu_rdma_abilities(nic->gpu) : (struct ferry_gpu_rdma){.dmabuf = false};
    if (nic->gpu >= 0)
        ferry_error_keep(&nic->no_gpu_direct,
                         ferry_nic_check_distance(FERRY_NIC_PARAMS(host, false), nic->context->device->name,
                                                  host->options, gpu.is_coherent));
    if (nic->no_gpu_direct.status != FERRY_OK)
        return;
    nic->has_dmabuf =
        (setting == FERRY_AUTO || setting == FERRY_GPU_DIRECT_DMABUF) && gpu.dmabuf && takes_dmabuf(nic);
    nic->has_peermem = (setting == FERRY_AUTO || setting == FERRY_GPU_DIRECT_PEERMEM) && gpu.peermem;
    nic->gpu_mem_kind = FERRY_VERBS_GPU | (gpu.orders_writes ? 0 : FERRY_VERBS_UNORDERED);
    if (nic->has_dmabuf || nic->has_peermem) {
        prove_ways(nic, host);
        return;
    }
    nic->no_gpu_direct.status = FERRY_ERR_UNSUPPORTED;
    snprintf(nic->no_gpu_direct.reason, sizeof(nic->no_gpu_direct.reason), "%s does not reach GPU memory: %s",
             nic->port.name,
             setting == FERRY_GPU_DIRECT_NO       ? "FERRY_GPU_DIRECT is no"
             : setting != FERRY_GPU_DIRECT_DMABUF ? "the GPU has no GPUDirect RDMA"
             : gpu.dmabuf                         ? "FERRY_GPU_DIRECT is dmabuf, which the NIC lacks"
                          : "FERRY_GPU_DIRECT is dmabuf, which the GPU's driver lacks");
}

/* ---- This rank's memory ---- */

/* Whether this rank lets a NIC add to memory whose ibv_atomic_cap is `atomics`. */
static bool allows_adds(const struct ferry_verbs_nic *nic, uint32_t atomics)
{
    const int64_t setting = nic->options.nic_atomics;
    return nic->limits.atomic_cap != IBV_ATOMIC_NONE &&
           (setting == FERRY_AUTO ? atomics == IBV_ATOMIC_GLOB : setting != 0 && atomics != IBV_ATOMIC_NONE);
}

static enum ibv_atomic_cap atomics_in(const struct ferry_verbs_nic *nic, const struct ferry_memory *memory)
{
    /* A GPU's own adds never cross PCIe, so no NIC is atomic with them. */
    const enum ibv_atomic_cap atomics =
        ferry_type_is_on_gpu(memory->type) ? IBV_ATOMIC_HCA : nic->limits.atomic_cap;
    return allows_adds(nic, atomics) && !memory->read_only ? atomics : IBV_ATOMIC_NONE;
}

static bool uses_atomics(const struct ferry_verbs_nic *nic)
{
    return nic->limits.atomic_cap != IBV_ATOMIC_NONE && nic->options.nic_atomics != 0;
}

/*
 * A signal's word has one writer, so a NIC's add need not be atomic with anybody else's. A NIC with global
 * atomics sends them on as PCIe atomics, which a GPU may refuse.
 */
static bool takes_atomic_signals(const struct ferry_verbs_nic *nic, const struct ferry_memory *memory)
{
    return uses_atomics(nic) && !memory->read_only &&
           (!ferry_type_is_on_gpu(memory->type) || nic->limits.atomic_cap == IBV_ATOMIC_HCA);
}

int ferry_verbs_register_memory(void *state, const struct ferry_memory *memory, void **key)
{
    const struct ferry_verbs_nic *nic = state;
    const bool on_gpu = ferry_type_is_on_gpu(memory->type);
    struct ferry_verbs_key *own = calloc(1, sizeof(*own));
    if (!own)
        return ferry_fail_memory("a memory key");
    own->rkey.mem_kind = on_gpu ? nic->gpu_mem_kind : FERRY_VERBS_HOST;
    own->rkey.atomics = atomics_in(nic, memory);
    own->rkey.signals_by_atomics = takes_atomic_signals(nic, memory);
    const bool takes_atomics = own->rkey.atomics != IBV_ATOMIC_NONE || own->rkey.signals_by_atomics;
    const int access = IBV_ACCESS_REMOTE_READ |
                       (memory->read_only ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) |
                       (takes_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    const int status = on_gpu ? register_gpu(nic, memory, access, &own->mr)
                              : ferry_verbs_register_host(nic, memory->base, memory->bytes, access, &own->mr);
    if (!own->mr) {
        free(own);
        return status;
    }
    own->lkey = own->mr->lkey;
    own->rkey.key = own->mr->rkey;
    own->published = (struct ferry_packed){&own->rkey, sizeof(own->rkey)};
    *key = own;
    return FERRY_OK;
}

void ferry_verbs_deregister_memory(void *state, void *key)
{
    const struct ferry_verbs_nic *nic = state;
    struct ferry_verbs_key *own = key;
    const int error = ferry_ibv.dereg_mr(own->mr);
    if (error != 0)
        ferry_log(FERRY_LOG_WARN, "verbs: %s cannot deregister memory (error %d)", nic->port.name, error);
    free(own);
}

/* ---- A peer's memory ---- */

int ferry_verbs_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory)
{
    const struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    struct ferry_verbs_rkey published;
    memcpy(&published, blob->data, sizeof(published));
    const bool has_mem_kind =
        published.mem_kind == FERRY_VERBS_HOST ||
        (verbs->peer_has_gpu && (published.mem_kind & ~(uint32_t)FERRY_VERBS_UNORDERED) == FERRY_VERBS_GPU);
    if (blob->bytes != sizeof(published) || !has_mem_kind)
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d sent something that is no memory key of verbs",
                          verbs->peer);
    const bool signals_by_atomics = published.signals_by_atomics && uses_atomics(verbs->nic);
    memory->key = (void *)((uintptr_t)signals_by_atomics << FERRY_VERBS_SIGNALS_SHIFT |
                           (uintptr_t)published.mem_kind << FERRY_VERBS_MEM_KIND_SHIFT | published.key);
    if (!allows_adds(verbs->nic, published.atomics))
        memory->lacks_atomics = true;
    return FERRY_OK;
}
