/* The mock libibverbs' protection domains and memory regions. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/verbs/mock/internal.h"

/* A key is an index, a serial number, and whether it is the remote one. */
enum { MOST_REGIONS = 1 << 18, REMOTE_KEY = 1 << 30 };

static struct region *regions[MOST_REGIONS];
static uint32_t last_key;

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    HOLD_LOCK;
    struct domain *domain = mock_alloc(sizeof(*domain));
    domain->pd.context = context;
    device_of(context)->children++;
    counts.objects++;
    return &domain->pd;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *pd)
{
    HOLD_LOCK;
    if (((struct domain *)pd)->children > 0)
        violation("a protection domain is freed before %u of its regions and queue queue_pairs",
                  ((struct domain *)pd)->children);
    device_of(pd->context)->children--;
    counts.objects--;
    free(pd);
    return 0;
}

/* Whether the kernel could pin the pages. GPU memory is mapped with no rights. */
static bool can_pin(uintptr_t address, size_t bytes, bool for_writing)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    const uintptr_t end = address + bytes;
    char line[4352];
    while (maps && address < end && fgets(line, sizeof(line), maps)) {
        char *rest = NULL;
        const uintptr_t first = strtoull(line, &rest, 16);
        const uintptr_t last = strtoull(rest + 1, &rest, 16);
        if (first <= address && address < last && rest[1] == 'r' && (!for_writing || rest[2] == 'w'))
            address = last;
    }
    if (maps)
        fclose(maps);
    return address >= end;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, uint64_t address, size_t bytes, int access,
                                 struct gpu *gpu)
{
    struct device *device = device_of(pd->context);
    if (bytes == 0 ||
        (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
         !(access & IBV_ACCESS_LOCAL_WRITE)) ||
        (access & IBV_ACCESS_REMOTE_ATOMIC && device->atomics == IBV_ATOMIC_NONE))
        return refuse(EINVAL);
    if ((!gpu && bytes > device->lockable - device->locked) || counts.objects >= MOST_REGIONS)
        return refuse(ENOMEM);
    do
        last_key = (last_key + 1) % REMOTE_KEY;
    while (regions[last_key % MOST_REGIONS]);
    struct region *region = regions[last_key % MOST_REGIONS] = mock_alloc(sizeof(*region));
    *region = (struct region){
        {pd->context, pd, (void *)address, bytes, 0, last_key, last_key | REMOTE_KEY}, access, gpu};
    device->locked += gpu ? 0 : bytes;
    ((struct domain *)pd)->children++;
    counts.objects++;
    counts.relaxed_regions += (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    counts.read_only_regions += access == IBV_ACCESS_REMOTE_READ;
    return &region->mr;
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    const bool is_host = can_pin((uintptr_t)addr, length, access & IBV_ACCESS_LOCAL_WRITE);
    HOLD_LOCK;
    struct gpu *gpu = !is_host && device_of(pd->context)->peermem ? gpu_of((uintptr_t)addr) : NULL;
    struct ibv_mr *mr =
        is_host || gpu ? add_region(pd, (uintptr_t)addr, length, access, gpu) : refuse(EFAULT);
    counts.peermem_regions += mr && gpu;
    return mr;
}

/* The descriptor is only checked: `iova` has to be the memory's address. */
EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                          int fd, int access)
{
    HOLD_LOCK;
    const uint64_t support = device_of(pd->context)->dmabuf;
    if (support == 0)
        return refuse(EOPNOTSUPP);
    const off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0)
        return refuse(EBADF);
    struct gpu *gpu = support == 1 ? gpu_of(iova) : NULL;
    if (!gpu || (iova - offset) % (uint64_t)sysconf(_SC_PAGESIZE) != 0 || offset + length > (uint64_t)size)
        return refuse(EINVAL);
    struct ibv_mr *mr = add_region(pd, iova, length, access, gpu);
    counts.dmabuf_regions += mr != NULL;
    return mr;
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
    HOLD_LOCK;
    device_of(mr->context)->locked -= ((struct region *)mr)->gpu ? 0 : mr->length;
    ((struct domain *)mr->pd)->children--;
    counts.objects--;
    regions[mr->lkey % MOST_REGIONS] = NULL;
    free(mr);
    return 0;
}

struct region *region_find(const struct ibv_pd *pd, uint32_t key, bool remote, uint64_t address,
                           uint64_t bytes, int access)
{
    struct region *region = regions[key % MOST_REGIONS];
    if (!region || region->mr.pd != pd || key != (remote ? region->mr.rkey : region->mr.lkey) ||
        (region->access & access) != access)
        return NULL;
    const uint64_t offset = address - (uintptr_t)region->mr.addr;
    return offset <= region->mr.length && bytes <= region->mr.length - offset ? region : NULL;
}

/* A NIC moves an aligned word in one piece. */
static bool is_word(uint64_t address, size_t bytes)
{
    return bytes == sizeof(uint64_t) && address % sizeof(uint64_t) == 0;
}

void region_read(const struct region *region, uint64_t address, void *to, size_t bytes)
{
    if (region->gpu) {
        gpu_read(region->gpu, address, to, bytes);
        if (device_of(region->mr.context)->gpu_access == GPU_STRAYS)
            memset(to, 0xff, bytes);
    } else if (is_word(address, bytes)) {
        const uint64_t word = __atomic_load_n((const uint64_t *)address, __ATOMIC_ACQUIRE);
        memcpy(to, &word, sizeof(word));
    } else {
        memcpy(to, (const void *)address, bytes);
    }
}

void region_write(const struct region *region, uint64_t address, const void *from, size_t bytes)
{
    uint64_t word;
    if (region->gpu) {
        if (device_of(region->mr.context)->gpu_access == GPU_WORKS)
            gpu_write(region->gpu, address, from, bytes);
    } else if (is_word(address, bytes)) {
        memcpy(&word, from, sizeof(word));
        __atomic_store_n((uint64_t *)address, word, __ATOMIC_RELEASE);
    } else {
        memcpy((void *)address, from, bytes);
    }
}

/* Atomic with the CPU's adds only if the device says so. */
uint64_t region_add(const struct region *region, uint64_t address, uint64_t value)
{
    uint64_t before = 0;
    if (!region->gpu && device_of(region->mr.context)->atomics == IBV_ATOMIC_GLOB)
        return __atomic_fetch_add((uint64_t *)address, value, __ATOMIC_RELEASE);
    region_read(region, address, &before, sizeof(before));
    const uint64_t after = before + value;
    region_write(region, address, &after, sizeof(after));
    return before;
}
