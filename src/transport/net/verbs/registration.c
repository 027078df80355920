/* No memory is registered with relaxed ordering: any word of it may be a flag. */
#include "base/rounding.h"
#include "transport/net/verbs/link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "device/gpu.h"

struct published {
    uint32_t key, place;
    uint32_t atomics; /* an ibv_atomic_cap */
    uint32_t signals_by_atomics;
};

static int fail_to_register(const struct ferry_verbs_nic *nic, size_t bytes, const char *how)
{
    const int error = errno;
    char what[96];
    snprintf(what, sizeof(what), "register %zu bytes %s", bytes, how);
    return ferry_ibv_fail(nic->port.name, what, error);
}

int ferry_verbs_register_host(const struct ferry_verbs_nic *nic, void *base, size_t bytes, int access,
                              struct ibv_mr **region)
{
    *region = ferry_ibv.reg_mr(nic->domain, base, bytes, access);
    return *region ? FERRY_OK : fail_to_register(nic, bytes, "of host memory");
}

/* ---- GPU memory ---- */

static int register_dmabuf(const struct ferry_verbs_nic *nic, char *base, size_t bytes, int access,
                           struct ibv_mr **region)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t lead = (uintptr_t)base % page;
    int fd = -1;
    int status = ferry_gpu_export_dmabuf(nic->gpu, base - lead, ferry_round_up(lead + bytes, page), &fd);
    if (status != FERRY_OK)
        return status;
    *region = ferry_ibv.reg_dmabuf_mr(nic->domain, lead, bytes, (uintptr_t)base, fd, access);
    status = *region ? FERRY_OK : fail_to_register(nic, bytes, "by dma-buf");
    close(fd);
    return status;
}

static int register_peermem(const struct ferry_verbs_nic *nic, char *base, size_t bytes, int access,
                            struct ibv_mr **region)
{
    *region = ferry_ibv.reg_mr(nic->domain, base, bytes, access);
    return *region ? FERRY_OK : fail_to_register(nic, bytes, "as peer memory (is nvidia_peermem loaded?)");
}

static int register_gpu(const struct ferry_verbs_nic *nic, const struct ferry_memory *memory, int access,
                        struct ibv_mr **region)
{
    char first_reason[FERRY_REASON_BYTES] = "";
    if (memory->type == FERRY_TYPE_MANAGED)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a NIC cannot reach managed memory");
    if (!nic->has_dmabuf && !nic->has_peermem)
        return ferry_error_raise(&nic->no_gpu_direct);
    if (memory->type == FERRY_TYPE_PLAIN)
        ferry_gpu_finish_copies_in(nic->gpu, memory->base);
    if (nic->has_dmabuf) {
        const int status = register_dmabuf(nic, memory->base, memory->bytes, access, region);
        if (status == FERRY_OK || !nic->has_peermem)
            return status;
        ferry_append(first_reason, sizeof(first_reason), "%s; ", ferry_last_error());
    }
    const int status = register_peermem(nic, memory->base, memory->bytes, access, region);
    return status == FERRY_OK ? status : ferry_fail(status, "%s%s", first_reason, ferry_last_error());
}

/* A NIC that knows dma-buf complains about the descriptor, and another about the call. */
static bool takes_dmabuf(const struct ferry_verbs_nic *nic)
{
    if (!ferry_ibv.reg_dmabuf_mr)
        return false;
    struct ibv_mr *region = ferry_ibv.reg_dmabuf_mr(nic->domain, 0, 1, 0, -1, 0);
    if (region)
        ferry_ibv.dereg_mr(region);
    return region || (errno != EOPNOTSUPP && errno != EPROTONOSUPPORT);
}

/* Peer memory shows only by trying. Allocating GPU memory for that could wait for the user's kernels. */
void ferry_verbs_try_gpu_direct(struct ferry_verbs_nic *nic)
{
    const int64_t wish = nic->options.gpu_direct;
    const struct ferry_gpu_rdma gpu =
        nic->gpu >= 0 ? ferry_gpu_rdma_abilities(nic->gpu) : (struct ferry_gpu_rdma){false, false, false};
    nic->has_dmabuf =
        (wish == FERRY_AUTO || wish == FERRY_GPU_DIRECT_DMABUF) && gpu.dmabuf && takes_dmabuf(nic);
    nic->has_peermem = (wish == FERRY_AUTO || wish == FERRY_GPU_DIRECT_PEERMEM) && gpu.peermem;
    nic->gpu_place = FERRY_VERBS_GPU | (gpu.orders_writes ? 0 : FERRY_VERBS_UNORDERED);
    if (nic->has_dmabuf || nic->has_peermem)
        return;
    nic->no_gpu_direct.status = FERRY_ERR_UNSUPPORTED;
    snprintf(nic->no_gpu_direct.reason, sizeof(nic->no_gpu_direct.reason), "%s does not reach GPU memory: %s",
             nic->port.name,
             wish == FERRY_GPU_DIRECT_NO       ? "FERRY_GPU_DIRECT is no"
             : wish != FERRY_GPU_DIRECT_DMABUF ? "the GPU has no GPUDirect RDMA"
             : gpu.dmabuf                      ? "FERRY_GPU_DIRECT is dmabuf, which the NIC lacks"
                                               : "FERRY_GPU_DIRECT is dmabuf, which the GPU's driver lacks");
}

/* ---- This rank's memory ---- */

/* Whether this rank lets a NIC add to memory in which adds are that atomic. */
static bool allows_adds(const struct ferry_verbs_nic *nic, uint32_t atomics)
{
    const int64_t wish = nic->options.nic_atomics;
    return nic->limits.atomic_cap != IBV_ATOMIC_NONE &&
           (wish == FERRY_AUTO ? atomics == IBV_ATOMIC_GLOB : wish != 0 && atomics != IBV_ATOMIC_NONE);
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
    own->place = on_gpu ? nic->gpu_place : FERRY_VERBS_HOST;
    own->atomics = atomics_in(nic, memory);
    own->signals_by_atomics = takes_atomic_signals(nic, memory);
    const bool takes_atomics = own->atomics != IBV_ATOMIC_NONE || own->signals_by_atomics;
    const int access = IBV_ACCESS_REMOTE_READ |
                       (memory->read_only ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE) |
                       (takes_atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0);
    const int status =
        on_gpu ? register_gpu(nic, memory, access, &own->region)
               : ferry_verbs_register_host(nic, memory->base, memory->bytes, access, &own->region);
    if (!own->region) {
        free(own);
        return status;
    }
    own->local = own->region->lkey;
    *key = own;
    return FERRY_OK;
}

void ferry_verbs_deregister_memory(void *state, void *key)
{
    const struct ferry_verbs_nic *nic = state;
    struct ferry_verbs_key *own = key;
    const int error = ferry_ibv.dereg_mr(own->region);
    if (error != 0)
        ferry_log(FERRY_LOG_WARN, "verbs: %s cannot deregister memory (error %d)", nic->port.name, error);
    free(own);
}

int ferry_verbs_publish(void *state, void *key, struct ferry_blob *blob)
{
    const struct ferry_verbs_key *own = key;
    const struct published published = {own->region->rkey, own->place, own->atomics, own->signals_by_atomics};
    (void)state;
    blob->bytes = sizeof(published);
    memcpy(blob->data, &published, sizeof(published));
    return FERRY_OK;
}

/* ---- A peer's ---- */

int ferry_verbs_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory)
{
    const struct ferry_verbs_link *verbs = (struct ferry_verbs_link *)link;
    struct published published;
    memcpy(&published, blob->data, sizeof(published));
    const bool has_place =
        published.place == FERRY_VERBS_HOST ||
        (verbs->peer_has_gpu && (published.place & ~(uint32_t)FERRY_VERBS_UNORDERED) == FERRY_VERBS_GPU);
    if (blob->bytes != sizeof(published) || !has_place)
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d sent something that is no memory key of verbs",
                          verbs->peer);
    const bool signals_by_atomics = published.signals_by_atomics && uses_atomics(verbs->nic);
    memory->key = (void *)((uintptr_t)signals_by_atomics << FERRY_VERBS_SIGNALS_SHIFT |
                           (uintptr_t)published.place << FERRY_VERBS_PLACE_SHIFT | published.key);
    if (!allows_adds(verbs->nic, published.atomics))
        memory->lacks_atomics = true;
    return FERRY_OK;
}

void ferry_verbs_detach(struct ferry_link *link, void *key)
{
    (void)link;
    (void)key;
}
