/* When an island's GPUs exchange through host memory, and the GPU memory that they then need. */
#include <string.h>

#include "collective/coll.h"
#include "device/backing.h"

/* ---- Whether the members should map each other's memory ---- */

static bool has_amd_cpu(void)
{
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

static bool spans_more_than_two_gpus(const ferry_coll *coll, uint32_t members, const char *own_uuid)
{
    ferry_rank_info second = {.gpu_uuid = ""}, other;
    for (uint32_t member = 0; member < members; member++) {
        ferry_rank_query(coll->comm, coll->island_ranks[member], &other);
        if (strcmp(other.gpu_uuid, own_uuid) == 0 || strcmp(other.gpu_uuid, second.gpu_uuid) == 0)
            continue;
        if (second.gpu_uuid[0])
            return true;
        second = other;
    }
    return false;
}

/* NCCL's default goes through no CPU, unless that is an AMD one with only two GPUs. */
static enum ferry_p2p_level level_for(const ferry_coll *coll, uint32_t members, const char *own_uuid)
{
    if (coll->options.p2p_level != FERRY_AUTO)
        return (enum ferry_p2p_level)coll->options.p2p_level;
    return has_amd_cpu() && !spans_more_than_two_gpus(coll, members, own_uuid) ? FERRY_P2P_LEVEL_SYS
                                                                               : FERRY_P2P_LEVEL_PXB;
}

bool ferry_island_avoids_peer_access(const ferry_coll *coll, uint32_t members)
{
    ferry_rank_info own, other;
    ferry_rank_query(coll->comm, (int)coll->dev.rank, &own);
    const enum ferry_p2p_level level = level_for(coll, members, own.gpu_uuid);
    if (level == FERRY_P2P_LEVEL_NONE)
        return true;
    for (uint32_t member = 0; member < members && ferry_coll_is_on_gpu(coll); member++) {
        ferry_rank_query(coll->comm, coll->island_ranks[member], &other);
        if (strcmp(own.gpu_uuid, other.gpu_uuid) == 0 ||
            ferry_nvml_check_p2p(own.gpu_uuid, other.gpu_uuid, level) == FERRY_OK)
            continue;
        ferry_log(FERRY_LOG_INFO, "the collectives of rank %u avoid peer access to rank %d: %s",
                  coll->dev.rank, coll->island_ranks[member], ferry_last_error());
        return true;
    }
    return false;
}

/* ---- The GPU memory of such a member ---- */

static int copy_table(const ferry_coll *coll, struct ferry_stream *stream, char *to, ferry_spread *spread)
{
    char *const *from = spread->unicast;
    spread->unicast = (char *const *)to;
    return ferry_stream_fill(coll->gpu, stream, to, from, coll->dev.scratch.size * sizeof(*from),
                             ferry_deadline(coll->dev.scratch.timeout_ns));
}

/* The team's tables of addresses go behind it, since each kernel starts by reading them. */
int ferry_island_place_local(ferry_coll *coll)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t table_bytes = dev->scratch.size * sizeof(char *);
    struct ferry_stream *stream = NULL;
    dev->local = dev->scratch.own;
    if (!dev->is_on_host)
        return FERRY_OK;
    int status = ferry_alloc(coll->comm, ferry_coll_is_on_gpu(coll) ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST,
                             coll->local_bytes + 2 * table_bytes, &coll->local);
    dev->local = coll->local;
    if (status != FERRY_OK || !ferry_coll_is_on_gpu(coll))
        return status;
    ferry_buffer_assign_around(coll->local, coll->comm);
    status = ferry_stream_create(coll->gpu, &stream);
    if (status != FERRY_OK)
        return status;
    char *tables = dev->local + coll->local_bytes;
    status = copy_table(coll, stream, tables, &dev->scratch.buffers);
    if (status == FERRY_OK)
        status = copy_table(coll, stream, tables + table_bytes, &dev->scratch.flags);
    ferry_stream_destroy(coll->gpu, stream);
    return status == FERRY_OK ? ferry_coll_load_host_kernels(coll->gpu, &coll->kernels) : status;
}
