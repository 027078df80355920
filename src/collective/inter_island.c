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

/* A collective's FIFOs are spread over the NICs anyway if they are many, and so need only one each. */
static uint32_t data_ports_of(const ferry_coll *coll, enum ferry_purpose purpose)
{
    const uint32_t most_ports = purpose == FERRY_FOR_CALLER ? 4096 : 64;
    return (uint32_t)ferry_clamp(most_ports / coll->dev.size, 1, coll->inter.connections);
}

/* The index of a FIFO's first data port among those of all FIFOs. FERRY_PURPOSES gives their number. */
static uint32_t first_data_port(const ferry_coll *coll, enum ferry_purpose purpose, int peer)
{
    uint32_t first = (uint32_t)peer * data_ports_of(coll, purpose);
    for (enum ferry_purpose earlier = 0; earlier < purpose; earlier++)
        first += coll->dev.size * data_ports_of(coll, earlier);
    return first;
}

static uint32_t fifo_channel_count(const ferry_coll *coll)
{
    return fifo_count(coll) + first_data_port(coll, FERRY_PURPOSES, 0);
}

static uint64_t fifo_table_bytes(const ferry_coll *coll)
{
    return fifo_count(coll) * sizeof(struct ferry_inter_fifo) +
           first_data_port(coll, FERRY_PURPOSES, 0) * sizeof(ferry_port);
}

static int open_channel(const ferry_coll *coll, int peer, enum ferry_coll_tag tag, uint32_t connection,
                        ferry_channel **channel)
{
    const enum ferry_side side = tag == FERRY_TAG_CONTROL ? FERRY_SIDE_HOST : coll->side;
    const ferry_channel_options options = {.tag = coll->first_tag + tag,
                                           .connection = connection % coll->inter.connections,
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

uint64_t ferry_inter_table_bytes(const ferry_coll *coll)
{
    const uint64_t rails = (uint64_t)coll->rail_blocks * coll->dev.islands;
    return fifo_table_bytes(coll) + rails * (sizeof(ferry_port) + sizeof(char *)) + rank_table_bytes(coll);
}

static int make_tables(ferry_coll *coll)
{
    struct ferry_coll_inter *inter = &coll->inter;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t fifo_bytes = fifo_table_bytes(coll);
    void *tables = NULL;
    inter->rails = calloc(rail_count(coll) + 1, sizeof(ferry_channel *));
    inter->fifos = calloc(fifo_channel_count(coll), sizeof(ferry_channel *));
    inter->rings = calloc(2 * (size_t)fifo_count(coll), sizeof(*inter->rings));
    if (!inter->rails || !inter->fifos || !inter->rings)
        return ferry_fail_memory("collectives");
    const uint64_t sources_at = fifo_bytes + rail_count(coll) * sizeof(ferry_port);
    const uint64_t ranks_at = sources_at + rail_count(coll) * sizeof(char *);
    inter->table_bytes = ferry_inter_table_bytes(coll);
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
    dev->rails = (const ferry_port *)(coll->inter.tables + fifo_table_bytes(coll));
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

/* All ranks must have the same layout and the same data ports, so the greatest needs count. */
static int agree_on_layout(ferry_coll *coll)
{
    struct needs {
        uint64_t island_bytes, connections;
    } most = {coll->island_bytes, (uint64_t)MAX(coll->options.nic_count, coll->options.proxy_threads)};
    struct needs *all = calloc(coll->dev.size, sizeof(*all));
    const int status = ferry_coll_agree(coll->comm, all ? FERRY_OK : ferry_fail_memory("collectives"), &most,
                                        all, sizeof(most));
    for (uint32_t rank = 0; all && status == FERRY_OK && rank < coll->dev.size; rank++)
        most = (struct needs){MAX(most.island_bytes, all[rank].island_bytes),
                              MAX(most.connections, all[rank].connections)};
    free(all);
    coll->inter.connections = (uint32_t)most.connections;
    coll->inter.buffer_bytes = ferry_layout_inter(coll, most.island_bytes);
    return status;
}

int ferry_inter_open(ferry_coll *coll)
{
    int status = agree_on_layout(coll);
    if (status != FERRY_OK)
        return status;
    status = make_tables(coll);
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

static ferry_channel **data_channel(const ferry_coll *coll, enum ferry_purpose purpose, int peer,
                                    uint32_t turn)
{
    const size_t index = ferry_inter_fifo_index(coll, purpose, peer);
    const size_t earlier_further = first_data_port(coll, purpose, peer) - index;
    return &coll->inter
                .fifos[turn == 0 ? 2 * index : 2 * (size_t)fifo_count(coll) + earlier_further + turn - 1];
}

/* Each pair of ranks starts at another NIC. Only the first data port must open if the peer has gone. */
static int open_data_channels(const ferry_coll *coll, enum ferry_purpose purpose, int peer,
                              struct ferry_inter_fifo *fifo)
{
    const enum ferry_coll_tag tag = purpose == FERRY_FOR_CALLER ? FERRY_TAG_DATA : FERRY_TAG_COLLECTIVE_DATA;
    const struct ferry_inter_fifo *fifos = (const struct ferry_inter_fifo *)coll->inter.tables;
    fifo->data = (const ferry_port *)(fifos + fifo_count(coll)) + first_data_port(coll, purpose, peer);
    fifo->ports = (uint8_t)data_ports_of(coll, purpose);
    for (uint32_t turn = 0; turn < fifo->ports; turn++) {
        ferry_channel **channel = data_channel(coll, purpose, peer, turn);
        int status = open_channel(coll, peer, tag, coll->dev.rank + (uint32_t)peer + turn, channel);
        if (status != FERRY_OK)
            return status == FERRY_ERR_PEER_GONE && turn > 0 ? FERRY_OK : status;
        const ferry_port port = ferry_channel_port(*channel);
        status = fill_table(coll, &fifo->data[turn], &port, sizeof(port));
        if (status != FERRY_OK)
            return status;
        fifo->open_ports++;
    }
    return FERRY_OK;
}

static void place_fifo(ferry_coll *coll, enum ferry_purpose purpose, int peer, struct ferry_inter_fifo *fifo)
{
    const struct ferry_p2p_layout *layout = &coll->p2p[purpose];
    const struct ferry_ring_set *set = &layout->between_islands;
    struct ferry_area *rings = &coll->inter.rings[2 * ferry_inter_fifo_index(coll, purpose, peer)];
    rings[0] = ferry_layout_inter_ring(coll, set, coll->dev.rank, (uint32_t)peer);
    rings[1] = ferry_layout_inter_ring(coll, set, (uint32_t)peer, coll->dev.rank);
    /* The two rings are equally long, and the second is this rank's only one for the peer. */
    fifo->send_buf = ferry_layout_inter_ring(coll, &layout->send_bufs, (uint32_t)peer, coll->dev.rank);
    fifo->lengths = layout->lengths +
                    (rings[1].offset - set->usual.offset) / FERRY_LINE_BYTES * (uint32_t)sizeof(uint16_t);
}

int ferry_inter_open_fifo(ferry_coll *coll, enum ferry_purpose purpose, int peer)
{
    const size_t index = ferry_inter_fifo_index(coll, purpose, peer);
    const enum ferry_coll_tag tag =
        purpose == FERRY_FOR_CALLER ? FERRY_TAG_CREDITS : FERRY_TAG_COLLECTIVE_CREDITS;
    ferry_channel **channels = &coll->inter.fifos[2 * index];
    struct ferry_inter_fifo fifo = {.data = NULL};
    if (channels[0])
        return FERRY_OK;
    place_fifo(coll, purpose, peer, &fifo);
    int status = open_data_channels(coll, purpose, peer, &fifo);
    if (status != FERRY_OK)
        return status;
    status = open_channel(coll, peer, tag, coll->dev.rank + (uint32_t)peer, &channels[1]);
    if (status != FERRY_OK && status != FERRY_ERR_PEER_GONE)
        return status;
    /* No credits go to or from a peer that has gone, so a data port can stand in for them. */
    fifo.credits = ferry_channel_port(channels[status == FERRY_OK]);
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
        status = close_all(coll->inter.fifos, fifo_channel_count(coll));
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
    free(inter->rings);
}
