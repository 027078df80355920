/*
 * The port channels to other islands, and the inter-island buffer that they copy between. That is in GPU
 * memory only if a NIC reaches it there. Otherwise it is pinned, which spares the data a trip through
 * staging.
 */
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>

#include "collective/coll.h"
#include "device/backing.h"

static uint32_t rail_count(const ferry_coll *coll)
{
    return coll->dev.scratch.member < coll->dev.owners ? coll->rail_blocks * coll->dev.islands : 0;
}

static uint32_t fifo_count(const ferry_coll *coll)
{
    return FERRY_PURPOSES * coll->dev.size;
}

static int open_channel(const ferry_coll *coll, int peer, enum ferry_coll_tag tag, uint32_t block,
                        ferry_channel **channel)
{
    const int64_t nics = coll->options.nic_count;
    const int64_t threads = coll->options.proxy_threads;
    const enum ferry_side side = tag == FERRY_TAG_CONTROL ? FERRY_SIDE_HOST : coll->side;
    const ferry_channel_options options = {.tag = coll->first_tag + tag,
                                           .connection = block % (uint32_t)MAX(nics, threads),
                                           .poster = side,
                                           .waiter = side,
                                           .transport = coll->inter.transport,
                                           .path = FERRY_PATH_PROXY};
    return ferry_channel_open(coll->comm, peer, &options, channel);
}

static int fill_table(const ferry_coll *coll, const void *to, const void *from, size_t bytes)
{
    if (ferry_coll_is_on_gpu(coll))
        return ferry_stream_fill(coll->gpu, coll->inter.stream, (void *)to, from, bytes,
                                 ferry_deadline(coll->dev.scratch.timeout_ns));
    memcpy((void *)to, from, bytes);
    return FERRY_OK;
}

static uint64_t rank_table_bytes(const ferry_coll *coll)
{
    return (coll->dev.islands + 1 + (uint64_t)coll->dev.size) * sizeof(uint32_t);
}

static int list_ranks_by_island(ferry_coll *coll, const uint32_t *table)
{
    struct ferry_dev_comm *dev = &coll->dev;
    uint32_t *starts = calloc(1, rank_table_bytes(coll));
    if (!starts)
        return ferry_fail_memory("collectives");
    uint32_t *ranks = starts + dev->islands + 1;
    for (uint32_t rank = 0; rank < dev->size; rank++)
        starts[coll->coords[rank].island + 1]++;
    for (uint32_t island = 0; island < dev->islands; island++)
        starts[island + 1] += starts[island];
    for (uint32_t rank = 0; rank < dev->size; rank++)
        ranks[starts[coll->coords[rank].island] + coll->coords[rank].member] = rank;
    dev->island_starts = table;
    dev->ranks_by_island = table + dev->islands + 1;
    const int status = fill_table(coll, table, starts, rank_table_bytes(coll));
    free(starts);
    return status;
}

static int make_tables(ferry_coll *coll)
{
    struct ferry_coll_inter *inter = &coll->inter;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t fifo_bytes = fifo_count(coll) * sizeof(struct ferry_inter_fifo);
    void *tables = NULL;
    inter->rails = calloc(rail_count(coll) + 1, sizeof(ferry_channel *));
    inter->fifos = calloc(2 * (size_t)fifo_count(coll), sizeof(ferry_channel *));
    if (!inter->rails || !inter->fifos)
        return ferry_fail_memory("collectives");
    const uint64_t sources_at = fifo_bytes + rail_count(coll) * sizeof(ferry_port);
    const uint64_t ranks_at = sources_at + rail_count(coll) * sizeof(char *);
    inter->table_bytes = ranks_at + rank_table_bytes(coll);
    int status =
        ferry_alloc(coll->comm, on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, inter->table_bytes, &tables);
    inter->tables = tables;
    ferry_buffer_assign_around(tables, coll->comm);
    if (status == FERRY_OK && on_gpu)
        status = ferry_stream_create(coll->gpu, &inter->stream);
    if (status != FERRY_OK)
        return status;
    coll->dev.rail_sources = (char **)(inter->tables + sources_at);
    return list_ranks_by_island(coll, (const uint32_t *)(inter->tables + ranks_at));
}

static int open_rails(ferry_coll *coll)
{
    struct ferry_dev_comm *dev = &coll->dev;
    if (rail_count(coll) == 0)
        return FERRY_OK;
    ferry_port *ports = calloc(rail_count(coll), sizeof(*ports));
    int status = ports ? FERRY_OK : ferry_fail_memory("collectives");
    for (uint32_t rank = 0; rank < dev->size && status == FERRY_OK; rank++) {
        if (rank == dev->rank || coll->coords[rank].member != dev->scratch.member)
            continue;
        for (uint32_t block = 0; block < coll->rail_blocks && status == FERRY_OK; block++) {
            const uint32_t index = block * dev->islands + coll->coords[rank].island;
            status = open_channel(coll, (int)rank, FERRY_TAG_RAIL, block, &coll->inter.rails[index]);
            ports[index] = ferry_channel_port(coll->inter.rails[index]);
            if (status == FERRY_OK && block == 0)
                status = ferry_team_tie(coll->scratch, coll->inter.rails[index]);
        }
    }
    dev->rails =
        (const ferry_port *)(coll->inter.tables + fifo_count(coll) * sizeof(struct ferry_inter_fifo));
    if (status == FERRY_OK)
        status = fill_table(coll, dev->rails, ports, rail_count(coll) * sizeof(*ports));
    free(ports);
    return status;
}

static bool goes_direct(const ferry_coll *coll)
{
    for (uint32_t i = 0; i < rail_count(coll); i++) {
        ferry_region_info own, peers;
        if (coll->inter.rails[i] &&
            (ferry_region_query(coll->inter.region, coll->inter.rails[i], &own, &peers) != FERRY_OK ||
             own.way == FERRY_WAY_STAGED || peers.way != FERRY_WAY_NETWORK))
            return false;
    }
    return true;
}

static int share_buffer(ferry_coll *coll, enum ferry_memory_kind kind)
{
    struct ferry_coll_inter *inter = &coll->inter;
    void *inter_buf = NULL;
    int status = ferry_coll_agree(coll->comm, ferry_alloc(coll->comm, kind, inter->buffer_bytes, &inter_buf),
                                  NULL, NULL, 0);
    coll->dev.inter_buf = inter_buf;
    ferry_buffer_assign_around(inter_buf, coll->comm);
    if (status == FERRY_OK)
        status = ferry_region_share(coll->comm, inter_buf, inter->buffer_bytes, &inter->region);
    coll->dev.inter_ref = ferry_region_ref(inter->region);
    return status;
}

static int release_buffer(ferry_coll *coll)
{
    const int status = ferry_region_release(coll->inter.region);
    if (status != FERRY_OK)
        return status;
    ferry_free(coll->dev.inter_buf);
    coll->inter.region = NULL;
    coll->dev.inter_buf = NULL;
    return FERRY_OK;
}

int ferry_inter_open(ferry_coll *coll)
{
    coll->inter.buffer_bytes = ferry_layout_inter(coll);
    int status = make_tables(coll);
    if (status == FERRY_OK)
        status = open_rails(coll);
    bool is_direct =
        status == FERRY_OK && ferry_coll_is_on_gpu(coll) && coll->options.gpu_direct != FERRY_GPU_DIRECT_NO;
    status = ferry_coll_agree_on_flag(coll->comm, status, &is_direct);
    if (status == FERRY_OK && is_direct) {
        status = share_buffer(coll, FERRY_MEMORY_GPU);
        is_direct = status == FERRY_OK && goes_direct(coll);
        if (status == FERRY_OK)
            status = ferry_coll_agree_on_flag(coll->comm, status, &is_direct);
        if (status == FERRY_OK && !is_direct)
            status = ferry_coll_agree(coll->comm, release_buffer(coll), NULL, NULL, 0);
    }
    ferry_log(FERRY_LOG_DEBUG, "rank %u reaches other islands through %s memory", coll->dev.rank,
              is_direct ? "GPU" : "host");
    return status == FERRY_OK && !is_direct ? share_buffer(coll, FERRY_MEMORY_HOST) : status;
}

int ferry_inter_open_fifo(ferry_coll *coll, enum ferry_purpose purpose, int peer)
{
    const size_t index = ferry_inter_fifo_index(coll, purpose, peer);
    const bool is_for_caller = purpose == FERRY_FOR_CALLER;
    ferry_channel **channels = &coll->inter.fifos[2 * index];
    if (channels[0])
        return FERRY_OK;
    int status =
        open_channel(coll, peer, is_for_caller ? FERRY_TAG_DATA : FERRY_TAG_COLLECTIVE_DATA, 0, &channels[0]);
    if (status != FERRY_OK)
        return status;
    status = open_channel(coll, peer, is_for_caller ? FERRY_TAG_CREDITS : FERRY_TAG_COLLECTIVE_CREDITS, 0,
                          &channels[1]);
    if (status != FERRY_OK && status != FERRY_ERR_PEER_GONE)
        return status;
    /* No credits go to or from a peer that has gone, so the data port can stand in for them. */
    const struct ferry_inter_fifo fifo = {
        ferry_channel_port(channels[0]), ferry_channel_port(channels[status == FERRY_OK]), {0, 0}, 0};
    return fill_table(coll, (struct ferry_inter_fifo *)coll->inter.tables + index, &fifo, sizeof(fifo));
}

int ferry_inter_abort(const ferry_coll *coll, int peer, uint64_t abort_flag)
{
    ferry_channel *channel = NULL;
    const int status = open_channel(coll, peer, FERRY_TAG_CONTROL, 0, &channel);
    if (status != FERRY_OK)
        return status;
    const ferry_port port = ferry_channel_port(channel);
    ferry_put_inline(&port, coll->dev.inter_ref, 0, abort_flag, sizeof(abort_flag));
    return ferry_channel_close(channel);
}

static int close_all(ferry_channel **channels, uint32_t count)
{
    for (uint32_t i = 0; channels && i < count; i++) {
        const int status = ferry_channel_close(channels[i]);
        if (status != FERRY_OK)
            return status;
        channels[i] = NULL;
    }
    return FERRY_OK;
}

int ferry_inter_close(ferry_coll *coll)
{
    int status = close_all(coll->inter.rails, rail_count(coll));
    if (status == FERRY_OK)
        status = close_all(coll->inter.fifos, 2 * fifo_count(coll));
    return status == FERRY_OK ? release_buffer(coll) : status;
}

void ferry_inter_free(ferry_coll *coll)
{
    struct ferry_coll_inter *inter = &coll->inter;
    if (inter->stream)
        ferry_stream_destroy(coll->gpu, inter->stream);
    ferry_free(coll->dev.inter_buf);
    ferry_free(inter->tables);
    free(inter->rails);
    free(inter->fifos);
}
