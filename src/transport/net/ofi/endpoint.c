#include "transport/net/ofi/endpoint.h"

#include "transport/net/ofi/provider.h"

/* FI_OPT_CUDA_API_PERMITTED, which the headers of 1.17 lack. */
enum { CUDA_API_PERMITTED = FI_OPT_FI_HMEM_P2P + 2 };

enum { KEY_TRIES = 8 };

#define TRY(endpoint, call, ...) check(endpoint, call(__VA_ARGS__), #call)

static int check(const struct ferry_ofi_endpoint *endpoint, int code, const char *call)
{
    return code == 0 ? FERRY_OK : ferry_ofi_fail(endpoint->provider, code, "%s on %s", call, endpoint->nic);
}

/* ---- Opening and closing ---- */

static int open_cq(struct ferry_ofi_endpoint *endpoint)
{
    struct fi_cq_attr wanted = {.size = endpoint->info->tx_attr->size + endpoint->info->rx_attr->size,
                                .format = FI_CQ_FORMAT_MSG,
                                .wait_obj = FI_WAIT_FD};
    struct fid_cq *made = NULL;
    if (fi_cq_open(endpoint->domain, &wanted, &made, NULL) == 0) {
        endpoint->cq = made;
        if (fi_control(&made->fid, FI_GETWAIT, &endpoint->events) != 0)
            endpoint->events = -1;
        return FERRY_OK;
    }
    wanted.wait_obj = FI_WAIT_NONE;
    const int status = TRY(endpoint, fi_cq_open, endpoint->domain, &wanted, &made, NULL);
    endpoint->cq = status == FERRY_OK ? made : NULL;
    return status;
}

/* A call that fails may leave rubbish in its result. */
static int open_domain(struct ferry_ofi_endpoint *endpoint)
{
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    struct fid_fabric *fabric = NULL;
    struct fid_domain *domain = NULL;
    struct fid_av *av = NULL;
    int status = check(endpoint, ferry_fi.fabric(endpoint->info->fabric_attr, &fabric, NULL), "fi_fabric");
    if (status != FERRY_OK)
        return status;
    endpoint->fabric = fabric;
    status = TRY(endpoint, fi_domain, fabric, endpoint->info, &domain, NULL);
    if (status != FERRY_OK)
        return status;
    endpoint->domain = domain;
    status = TRY(endpoint, fi_av_open, domain, &table, &av, NULL);
    if (status != FERRY_OK)
        return status;
    endpoint->av = av;
    return open_cq(endpoint);
}

static int forbid_cuda_calls(struct ferry_ofi_endpoint *endpoint)
{
    const bool is_permitted = false;
    const int code = ferry_fi.api < FI_VERSION(1, 18)
                         ? -FI_ENOPROTOOPT
                         : fi_setopt(&endpoint->handle->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED,
                                     &is_permitted, sizeof(is_permitted));
    if (code == 0)
        return FERRY_OK;
    ferry_ofi_set_error(endpoint->provider, code, "it cannot promise to make no CUDA call");
    return FERRY_ERR_UNSUPPORTED;
}

/* EFA aborts the process if it has no queue for a failure that belongs to a peer's operation. */
static int bind_eq(struct ferry_ofi_endpoint *endpoint)
{
    struct fid_eq *made = NULL;
    if (ferry_ofi_tier_of(endpoint->provider) != FERRY_OFI_HARDWARE)
        return FERRY_OK;
    int code = fi_eq_open(endpoint->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_NONE}, &made, NULL);
    if (code == 0) {
        endpoint->eq = made;
        code = fi_ep_bind(endpoint->handle, &made->fid, 0);
    }
    const bool has_none = code == -FI_ENOSYS || code == -FI_EINVAL || code == -FI_EOPNOTSUPP;
    return has_none ? FERRY_OK : check(endpoint, code, "an event queue");
}

static int enable(struct ferry_ofi_endpoint *endpoint)
{
    struct fid_ep *handle = endpoint->handle;
    size_t bytes = sizeof(endpoint->address) - 1;
    int status = endpoint->gpu_use == FERRY_OFI_GPU_BY_NIC ? forbid_cuda_calls(endpoint) : FERRY_OK;
    if (status == FERRY_OK)
        status = TRY(endpoint, fi_ep_bind, handle, &endpoint->av->fid, 0);
    if (status == FERRY_OK)
        status = TRY(endpoint, fi_ep_bind, handle, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV);
    if (status == FERRY_OK)
        status = bind_eq(endpoint);
    if (status == FERRY_OK)
        status = TRY(endpoint, fi_enable, handle);
    if (status == FERRY_OK)
        status = TRY(endpoint, fi_getname, &handle->fid, endpoint->address, &bytes);
    endpoint->address_bytes = bytes;
    return status;
}

int ferry_ofi_endpoint_open(struct ferry_ofi_endpoint *endpoint, struct fi_info *info,
                            enum ferry_ofi_gpu_use gpu_use)
{
    struct fid_ep *handle = NULL;
    *endpoint = (struct ferry_ofi_endpoint){.info = info,
                                            .provider = info->fabric_attr->prov_name,
                                            .nic = info->domain_attr->name,
                                            .gpu_use = gpu_use,
                                            .events = -1};
    info->tx_attr->op_flags = 0; /* each operation says when it is complete */
    int status = open_domain(endpoint);
    if (status == FERRY_OK)
        status = TRY(endpoint, fi_endpoint, endpoint->domain, info, &handle, NULL);
    if (status != FERRY_OK)
        return status;
    endpoint->handle = handle;
    return enable(endpoint);
}

static bool demands(const struct ferry_ofi_endpoint *endpoint, int mode)
{
    return (endpoint->info->domain_attr->mr_mode & mode) != 0;
}

void ferry_ofi_endpoint_shut(struct ferry_ofi_endpoint *endpoint)
{
    /* It cannot be closed while memory is bound to it. */
    while (endpoint->mrs && demands(endpoint, FI_MR_ENDPOINT))
        ferry_ofi_deregister(endpoint->mrs);
    if (endpoint->handle && TRY(endpoint, fi_close, &endpoint->handle->fid) != FERRY_OK)
        ferry_log(FERRY_LOG_WARN, "%s", ferry_last_error());
    endpoint->handle = NULL;
}

void ferry_ofi_endpoint_close(struct ferry_ofi_endpoint *endpoint)
{
    ferry_ofi_endpoint_shut(endpoint);
    if (endpoint->eq)
        fi_close(&endpoint->eq->fid);
    if (endpoint->cq)
        fi_close(&endpoint->cq->fid);
    if (endpoint->av)
        fi_close(&endpoint->av->fid);
    if (endpoint->domain)
        fi_close(&endpoint->domain->fid);
    if (endpoint->fabric)
        fi_close(&endpoint->fabric->fid);
    if (endpoint->info)
        ferry_fi.freeinfo(endpoint->info);
    *endpoint = (struct ferry_ofi_endpoint){.events = -1};
}

/* ---- Registered memory ---- */

/* Whoever knows the key can write to the memory, so it is as random as the provider allows. */
static int register_under_any_key(struct ferry_ofi_endpoint *endpoint, struct fi_mr_attr *wanted,
                                  struct fid_mr **handle)
{
    const size_t key_bytes = endpoint->info->domain_attr->mr_key_size;
    int code = -FI_ENOKEY;
    for (int i = 0; i < KEY_TRIES && code == -FI_ENOKEY; i++) {
        struct ferry_token random;
        const int status = ferry_token_random(&random);
        if (status != FERRY_OK)
            return status;
        wanted->requested_key = key_bytes > 0 && key_bytes < sizeof(uint64_t)
                                    ? random.word[0] >> (64 - 8 * key_bytes)
                                    : random.word[0] >> 1;
        code = fi_mr_regattr(endpoint->domain, wanted, 0, handle);
    }
    if (code == 0)
        return FERRY_OK;
    return ferry_ofi_fail(
        endpoint->provider, code, "cannot register %zu bytes of %s with %s", wanted->mr_iov->iov_len,
        wanted->iface == FI_HMEM_CUDA ? "GPU memory" : "host memory (see ulimit -l)", endpoint->nic);
}

int ferry_ofi_register(struct ferry_ofi_endpoint *endpoint, void *base, size_t bytes, uint64_t access,
                       int gpu, struct ferry_ofi_mr *mr)
{
    const struct iovec range = {base, bytes};
    const bool is_exposed = (access & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0;
    union {
        struct fi_mr_attr attributes;
        char room[FERRY_OFI_ROOM_TO_GROW];
    } wanted = {.room = ""};
    struct fid_mr *handle = NULL;
    *mr = (struct ferry_ofi_mr){.handle = NULL};
    /* Without a descriptor, a provider that knows GPUs asks the driver where the memory is. */
    if (!is_exposed && !demands(endpoint, FI_MR_LOCAL) && endpoint->gpu_use == FERRY_OFI_NO_GPU)
        return FERRY_OK;
    wanted.attributes =
        (struct fi_mr_attr){.mr_iov = &range,
                            .iov_count = 1,
                            .access = access,
                            .iface = gpu >= 0 ? FI_HMEM_CUDA : FI_HMEM_SYSTEM,
                            .device.reserved = gpu >= 0 ? (uint64_t)ferry_gpu_ordinal(gpu) : 0};
    int status = register_under_any_key(endpoint, &wanted.attributes, &handle);
    if (status != FERRY_OK)
        return status;
    if (demands(endpoint, FI_MR_ENDPOINT))
        status = TRY(endpoint, fi_mr_bind, handle, &endpoint->handle->fid, 0);
    if (demands(endpoint, FI_MR_ENDPOINT) && status == FERRY_OK)
        status = TRY(endpoint, fi_mr_enable, handle);
    if (status != FERRY_OK) {
        fi_close(&handle->fid);
        return status;
    }
    *mr = (struct ferry_ofi_mr){handle, fi_mr_desc(handle), fi_mr_key(handle), endpoint->mrs, &endpoint->mrs};
    if (mr->next)
        mr->next->place = &mr->next;
    endpoint->mrs = mr;
    return FERRY_OK;
}

void ferry_ofi_deregister(struct ferry_ofi_mr *mr)
{
    if (!mr->handle)
        return;
    const int code = fi_close(&mr->handle->fid);
    if (code != 0)
        ferry_log(FERRY_LOG_WARN, "libfabric cannot deregister memory: %s", ferry_fi.strerror(-code));
    *mr->place = mr->next;
    if (mr->next)
        mr->next->place = mr->place;
    mr->handle = NULL;
}
