/* The mock libfabric's memory registration, which enforces each bit of a provider's mr_mode. */
#include "test/libfabric/mock/internal.h"

static bool demands(const struct domain *domain, int mode)
{
    return (domain->provider->mr_mode & mode) != 0;
}

static struct region **place_of(struct domain *domain, uint64_t key)
{
    struct region **place = &domain->regions[key % KEY_BUCKETS];
    while (*place && (*place)->fid.key != key)
        place = &(*place)->next;
    return place;
}

static int bind_region(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct region *region = (struct region *)fid;
    BEGIN("fi_mr_bind");
    if (!demands(region->domain, FI_MR_ENDPOINT) || other->fclass != FI_CLASS_EP || flags != 0)
        violation("a region is bound without FI_MR_ENDPOINT");
    region->endpoint = (struct endpoint *)other;
    region->endpoint->regions++;
    return 0;
}

/* Until then, the key is not to be asked for. */
static int enable_region(struct fid *fid, int command, void *argument)
{
    struct region *region = (struct region *)fid;
    BEGIN("fi_mr_enable");
    if (command != FI_ENABLE || argument || !region->endpoint || !region->endpoint->is_enabled)
        violation("a region is enabled before it is bound to an enabled endpoint");
    region->is_enabled = true;
    return 0;
}

static int close_region(struct fid *fid)
{
    struct region *region = (struct region *)fid;
    struct domain *domain = region->domain;
    HOLD_LOCK;
    if (region->is_closed)
        violation("a region is closed twice");
    *place_of(domain, region->fid.key) = region->next;
    if (region->endpoint)
        region->endpoint->regions--;
    region->is_closed = true;
    region->next = domain->closed;
    domain->closed = region;
    domain->children--;
    counts.objects--;
    return 0;
}

static int register_region(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags,
                           struct fid_mr **mr)
{
    static struct fi_ops calls = {.close = close_region, .bind = bind_region, .control = enable_region};
    static uint64_t last_key;
    struct domain *domain = (struct domain *)fid;
    const size_t key_bytes = domain->provider->key_bytes;
    const uint64_t base = (uintptr_t)wanted->mr_iov->iov_base;
    BEGIN("fi_mr_regattr");
    struct gpu *gpu = gpu_of(base);
    if (wanted->iov_count != 1 || flags != 0 || wanted->offset != 0 || wanted->mr_iov->iov_len == 0)
        violation("a region is not one range");
    if (wanted->iface != (gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM) || (gpu && !domain->has_hmem))
        violation("a region has the wrong iface, or GPU memory is registered without FI_HMEM");
    const uint64_t key = demands(domain, FI_MR_PROV_KEY) ? ++last_key : wanted->requested_key;
    if (key_bytes < sizeof(key) && key >> 8 * key_bytes != 0)
        violation("a key is longer than mr_key_size");
    if (*place_of(domain, key))
        return -FI_ENOKEY;
    const char *gpu_access = getenv("FABRIC_GPU_ACCESS");
    struct region *made = mock_alloc(sizeof(*made));
    *made = (struct region){.fid = {{FI_CLASS_MR, NULL, &calls}, made, key},
                            .domain = domain,
                            .base = base,
                            .bytes = wanted->mr_iov->iov_len,
                            .access = wanted->access,
                            .gpu = gpu,
                            .gpu_access = gpu && gpu_access ? gpu_access_named(gpu_access) : GPU_WORKS,
                            .is_enabled = !demands(domain, FI_MR_ENDPOINT)};
    *place_of(domain, key) = made;
    domain->children++;
    counts.objects++;
    counts.exposed_regions += (wanted->access & FI_REMOTE_READ) != 0;
    *mr = &made->fid;
    return 0;
}

struct fi_ops_mr region_calls = {.regattr = register_region};

/* ---- Transfers' use of it ---- */

static bool allows(const struct region *region, uint64_t address, uint64_t bytes, uint64_t access)
{
    const uint64_t offset = address - region->base;
    return region->is_enabled && !region->is_closed && (region->access & access) == access &&
           offset <= region->bytes && bytes <= region->bytes - offset;
}

struct piece own_piece(const struct endpoint *endpoint, struct iovec range, void *descriptor, uint64_t access)
{
    const struct piece piece = {(uintptr_t)range.iov_base, range.iov_len, descriptor};
    if (piece.region ? piece.region->domain != endpoint->domain ||
                           !allows(piece.region, piece.address, piece.bytes, access)
                     : demands(endpoint->domain, FI_MR_LOCAL) || gpu_of(piece.address))
        violation("a local buffer has no descriptor that allows its use");
    return piece;
}

bool find_piece(const struct endpoint *target, struct fi_rma_iov wanted, uint64_t access, struct piece *piece)
{
    const struct region *region = *place_of(target->domain, wanted.key);
    if (!region || region->gpu_access == GPU_FAILS)
        return false;
    const uint64_t origin = demands(target->domain, FI_MR_VIRT_ADDR) ? 0 : region->base;
    *piece = (struct piece){origin + wanted.addr, wanted.len, region};
    return allows(region, piece->address, piece->bytes, access);
}

static struct gpu *gpu_under(struct piece piece)
{
    if (piece.region && piece.region->is_closed)
        violation("a region is closed while a transfer of its own endpoint uses it");
    return piece.region ? piece.region->gpu : NULL;
}

void piece_read(struct piece piece, char *to)
{
    struct gpu *gpu = gpu_under(piece);
    if (gpu && piece.region->gpu_access == GPU_STRAYS)
        memset(to, 0xff, piece.bytes);
    else if (gpu)
        gpu_read(gpu, piece.address, to, piece.bytes);
    else
        memcpy(to, (const void *)piece.address, piece.bytes);
}

void piece_write(struct piece piece, const char *from)
{
    struct gpu *gpu = gpu_under(piece);
    if (gpu && piece.region->gpu_access == GPU_WORKS)
        gpu_write(gpu, piece.address, from, piece.bytes);
    else if (!gpu)
        memcpy((void *)piece.address, from, piece.bytes);
}
