/*
 * A model of a group's time: for each call, a latency and the bytes that its busiest rank moves within its
 * island and between islands. It measures nothing, and knows nothing of the links' real speed.
 */
#include "nccl/group.h"

/* In microseconds, and bytes for each microsecond. */
struct speeds {
    double one_shot_latency, latency, block_rate;
};

/* Rounded from the allreduces in docs/performance.md. */
static const struct speeds on_gpu = {4, 10, 10e3}, on_cpu = {1.5, 5, 7e3};

/* Assumed: a NIC of 200 Gb/s for each rank, and a trip through the proxy. */
#define NETWORK_RATE 25e3
#define NETWORK_LATENCY 15.0

/* Assumed for GPUs that exchange through host memory: 16 lanes of PCIe 4. */
#define PCIE_RATE 25e3

static const struct speeds *speeds_of(ncclComm_t comm)
{
    return comm->gpu >= 0 ? &on_gpu : &on_cpu;
}

/* If any island is in host memory, the others wait for it. */
static double island_rate(ncclComm_t comm, const ferry_coll_info *info, int blocks)
{
    const double rate = blocks * speeds_of(comm)->block_rate;
    return info->host_islands > 0 ? MIN(rate, PCIE_RATE) : rate;
}

/* The share of its data that a rank exchanges with the others of `count`. */
static double share_of_others(double count)
{
    return (count - 1) / count;
}

/* How often `count` ranks or islands each move a call's longer buffer, as docs/collectives.md has it. */
static double passes_of(enum ferry_collective_kind kind, double count)
{
    if (kind == FERRY_REDUCE || kind == FERRY_BROADCAST)
        return 1;
    return (kind == FERRY_ALLREDUCE ? 2 : 1) * share_of_others(count);
}

/* In one mapped island, small allreduces in a row share a launch, unless one needs the result of the last. */
static double latency_of(const ferry_collective *call, const ferry_coll_plan *plan,
                         const ferry_coll_info *info, const struct speeds *speeds, const void **last_fused)
{
    const bool is_one_shot = plan->algorithm == FERRY_ALGORITHM_ONE_SHOT;
    const bool can_be_fused =
        is_one_shot && call->kind == FERRY_ALLREDUCE && info->islands == 1 && info->host_islands == 0;
    const bool is_fused =
        can_be_fused && *last_fused && *last_fused != call->input && *last_fused != call->output;
    *last_fused = can_be_fused ? call->output : NULL;
    return is_fused ? 0 : is_one_shot ? speeds->one_shot_latency : speeds->latency;
}

/* `last_fused` is the previous collective's output, if this one may be fused with that. */
static double time_of_collective(const struct ferry_nccl_operation *operation, const ferry_coll_info *info,
                                 const void **last_fused)
{
    ncclComm_t comm = operation->comm;
    ferry_collective call = operation->collective;
    ferry_coll_plan plan = {FERRY_ALGORITHM_TWO_SHOT, 1, false};
    call.factor = &operation->factor;
    ferry_coll_explain(comm->coll, &call, &plan);
    const bool has_parts =
        call.kind != FERRY_ALLREDUCE && call.kind != FERRY_REDUCE && call.kind != FERRY_BROADCAST;
    const double bytes =
        (double)call.count * (double)ferry_datatype_bytes(call.type) * (has_parts ? comm->size : 1);
    const double latency = latency_of(&call, &plan, info, speeds_of(comm), last_fused);
    const double within =
        bytes * passes_of(call.kind, MAX(info->island_size, 2)) / island_rate(comm, info, plan.blocks);
    if (info->islands == 1)
        return latency + within;
    /* An island's ranks share what goes along the rails. The other kinds send to each remote rank. */
    const bool takes_rails = call.kind <= FERRY_ALLGATHER;
    const double remote_bytes = takes_rails ? bytes * passes_of(call.kind, info->islands) / info->island_size
                                            : bytes * (comm->size - info->island_size) / comm->size;
    const int hops = call.kind == FERRY_ALLREDUCE && plan.algorithm != FERRY_ALGORITHM_ONE_SHOT ? 2 : 1;
    return latency + hops * NETWORK_LATENCY + MAX(within, remote_bytes / NETWORK_RATE); /* they overlap */
}

/* A communicator's sends, receives and one-sided calls run together, and each direction has its own rate. */
struct p2p_load {
    double latency, busy[2];
};

static void add_p2p(const struct ferry_nccl_operation *operation, const ferry_coll_info *info,
                    struct p2p_load *load)
{
    ncclComm_t comm = operation->comm;
    const bool is_transfer = operation->is_transfer;
    const int peer = is_transfer ? operation->transfer.peer : operation->one_sided.peer;
    const double bytes = (double)(is_transfer ? operation->transfer.bytes : operation->one_sided.bytes);
    const bool is_remote = ferry_coll_island(comm->coll, peer) != ferry_coll_island(comm->coll, comm->rank);
    load->latency = MAX(load->latency, speeds_of(comm)->latency + (is_remote ? NETWORK_LATENCY : 0));
    load->busy[is_transfer && operation->transfer.receives] +=
        bytes / (is_remote ? NETWORK_RATE : island_rate(comm, info, info->blocks));
}

static double time_of_comm(ncclComm_t comm, const struct ferry_nccl_operation *operations, size_t count)
{
    struct p2p_load load = {0, {0, 0}};
    ferry_coll_info info = {.islands = 1, .island_size = 1, .blocks = 1};
    const void *last_fused = NULL;
    double time = 0;
    ferry_coll_query(comm->coll, &info);
    for (const struct ferry_nccl_operation *at = operations; at < operations + count; at++) {
        if (at->comm == comm && (at->is_transfer || at->is_one_sided))
            add_p2p(at, &info, &load);
        else if (at->comm == comm)
            time += time_of_collective(at, &info, &last_fused);
    }
    return time + load.latency + MAX(load.busy[0], load.busy[1]);
}

/* Communicators run side by side, so the slowest decides. */
float ferry_nccl_estimate(const struct ferry_nccl_operation *operations, size_t count)
{
    double longest = 0;
    for (size_t i = 0; i < count; i++) {
        size_t first = 0;
        while (operations[first].comm != operations[i].comm)
            first++;
        const double time = first == i ? time_of_comm(operations[i].comm, operations, count) : 0;
        longest = MAX(time, longest);
    }
    return (float)longest;
}

/* As in NCCL, without `info` this is an ordinary end, and the group runs. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    if (!info)
        return RESULT_OF(ferry_nccl_group_end());
    if (info->size >= sizeof(*info) && info->magic == NCCL_SIM_INFO_MAGIC)
        return RESULT_OF(ferry_nccl_group_end_or_estimate(&info->estimatedTime));
    const ncclResult_t result =
        GROUPED_RESULT_OF(ferry_fail(FERRY_ERR_ARGUMENT, "simInfo is not from NCCL_SIM_INFO_INITIALIZER"));
    ferry_nccl_group_end();
    return result;
}
NCCL_TWIN(ncclGroupSimulateEnd);
