/*
 * The port channels to other islands, and the inter-island buffer that they copy between. That is in GPU
 * memory only if a NIC reaches it there. Otherwise it is pinned, so that no collective waits for the proxy to
 * call CUDA.
 */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <ferry/device.h>

#include "collective/coll.h"
#include "device/driver_use.h"
#include "device/gpu.h"

static uint32_t rail_count(const ferry_coll *coll)
{
    return coll->dev.scratch.member < coll->dev.owners ? coll->blocks * coll->dev.islands : 0;
}

static int open_channel(const ferry_coll *coll, int peer, const char *transport, enum ferry_coll_tag tag,
                        uint32_t block, ferry_channel **channel)
{
    const int64_t nics = coll->options.nic_count;
    const int64_t threads = coll->options.proxy_threads;
    const enum ferry_side side = tag == FERRY_TAG_CONTROL ? FERRY_SIDE_HOST : coll->side;
    const ferry_channel_options options = {.tag = coll->first_tag + tag,
                                           .connection = block % (uint32_t)MAX(nics, threads),
                                           .poster = side,
                                           .waiter = side,
                                           .transport = transport};
    return ferry_channel_open(coll->comm, peer, &options, channel);
}

static enum ferry_driver_use driver_use_of(const ferry_channel *channel)
{
    return ferry_driver_use_of(ferry_channel_transport(channel));
}

/* Only a network has NICs to describe, or can fail to. */
static bool is_network(const ferry_coll *coll, const char *transport)
{
    char nics[8] = "";
    return ferry_transport_describe(coll->comm, transport, nics, sizeof(nics)) != FERRY_OK || nics[0];
}

/* FERRY_ERR_UNSUPPORTED if the transport does not reach the peer, or only through the driver. */
static int try_transport(const ferry_coll *coll, int peer, const char *transport)
{
    ferry_channel *trial = NULL;
    const int status = open_channel(coll, peer, transport, FERRY_TAG_CONTROL, 0, &trial);
    if (status != FERRY_OK)
        return status;
    const bool needs_driver = driver_use_of(trial) == FERRY_DRIVER_FOR_ALL_MEMORY;
    ferry_channel_close(trial);
    return needs_driver ? FERRY_ERR_UNSUPPORTED : FERRY_OK;
}

/*
 * A transport that calls the driver even for host memory is the last resort, unless it is named. A broken
 * network is skipped. A lack of resources is not, or the coll would keep a worse transport for good.
 */
static int choose_transport(const ferry_coll *coll, int peer, const char **transport)
{
    *transport = coll->inter.transport;
    if (coll->gpu < 0 || strcasecmp(*transport, "auto") != 0)
        return FERRY_OK;
    int status = try_transport(coll, peer, *transport);
    for (int i = 0; status == FERRY_ERR_UNSUPPORTED && ferry_transport_name(i); i++) {
        const char *name = ferry_transport_name(i);
        status = try_transport(coll, peer, name);
        if (status == FERRY_OK)
            *transport = name;
        else if (status != FERRY_ERR_UNSUPPORTED && is_network(coll, name))
            status = FERRY_ERR_UNSUPPORTED;
    }
    return status == FERRY_ERR_UNSUPPORTED ? FERRY_OK : status;
}

static int fill_table(const ferry_coll *coll, const void *to, const void *from, size_t bytes)
{
    if (ferry_coll_is_on_gpu(coll))
        return ferry_stream_fill(coll->gpu, coll->inter.stream, (void *)to, from, bytes,
                                 ferry_deadline(coll->dev.scratch.timeout_ns));
    memcpy((void *)to, from, bytes);
    return FERRY_OK;
}

static int make_tables(ferry_coll *coll)
{
    struct ferry_coll_inter *inter = &coll->inter;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t fifo_bytes = coll->dev.size * sizeof(struct ferry_inter_fifo);
    void *tables = NULL;
    inter->rails = calloc(rail_count(coll) + 1, sizeof(ferry_channel *));
    inter->fifos = calloc(2 * (size_t)coll->dev.size, sizeof(ferry_channel *));
    if (!inter->rails || !inter->fifos)
        return ferry_fail_memory("collectives");
    inter->table_bytes = fifo_bytes + rail_count(coll) * sizeof(ferry_port);
    int status =
        ferry_alloc(coll->comm, on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, inter->table_bytes, &tables);
    inter->tables = tables;
    return status == FERRY_OK && on_gpu ? ferry_stream_create(coll->gpu, &inter->stream) : status;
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
        const char *transport = NULL;
        status = choose_transport(coll, (int)rank, &transport);
        for (uint32_t block = 0; block < coll->blocks && status == FERRY_OK; block++) {
            const uint32_t index = block * dev->islands + coll->coords[rank].island;
            status =
                open_channel(coll, (int)rank, transport, FERRY_TAG_RAIL, block, &coll->inter.rails[index]);
            ports[index] = ferry_channel_port(coll->inter.rails[index]);
            if (status == FERRY_OK && block == 0)
                status = ferry_team_tie(coll->scratch, coll->inter.rails[index]);
        }
    }
    dev->rails = (const ferry_port *)(coll->inter.tables + dev->size * sizeof(struct ferry_inter_fifo));
    if (status == FERRY_OK)
        status = fill_table(coll, dev->rails, ports, rail_count(coll) * sizeof(*ports));
    free(ports);
    return status;
}

static bool could_go_direct(const ferry_coll *coll)
{
    const int64_t setting = coll->options.gpu_direct;
    for (uint32_t i = 0; i < rail_count(coll) && setting == FERRY_AUTO; i++)
        if (coll->inter.rails[i] && driver_use_of(coll->inter.rails[i]) == FERRY_DRIVER_FOR_GPU_MEMORY)
            return false;
    return ferry_coll_is_on_gpu(coll) && setting != FERRY_GPU_DIRECT_NO;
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
    bool is_direct = status == FERRY_OK && could_go_direct(coll);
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

int ferry_inter_open_fifo(ferry_coll *coll, int peer)
{
    ferry_channel **channels = &coll->inter.fifos[2 * peer];
    if (channels[0])
        return FERRY_OK;
    const char *transport = NULL;
    int status = choose_transport(coll, peer, &transport);
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE)
        status = open_channel(coll, peer, transport, FERRY_TAG_DATA, 0, &channels[0]);
    if (status != FERRY_OK)
        return status;
    status = open_channel(coll, peer, transport, FERRY_TAG_CREDITS, 0, &channels[1]);
    if (status != FERRY_OK && status != FERRY_ERR_PEER_GONE)
        return status;
    /* No credits go to or from a peer that has gone, so the data port can stand in for them. */
    const struct ferry_inter_fifo fifo = {
        ferry_channel_port(channels[0]), ferry_channel_port(channels[status == FERRY_OK]), {0, 0}};
    return fill_table(coll, (struct ferry_inter_fifo *)coll->inter.tables + peer, &fifo, sizeof(fifo));
}

int ferry_inter_abort(const ferry_coll *coll, int peer, uint64_t abort_flag)
{
    ferry_channel *channel = NULL;
    const char *transport = NULL;
    int status = choose_transport(coll, peer, &transport);
    if (status == FERRY_OK)
        status = open_channel(coll, peer, transport, FERRY_TAG_CONTROL, 0, &channel);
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
        status = close_all(coll->inter.fifos, 2 * coll->dev.size);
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
