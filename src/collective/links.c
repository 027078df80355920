/*
 * The port channels to other islands, and the far memory that they carry. That is GPU memory only where a NIC
 * reaches it, and else pinned memory that the kernels fill, so no collective waits for the proxy to call
 * CUDA.
 */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include <ferry/device.h>

#include "base/clock.h"
#include "collective/coll.h"
#include "device/gpu.h"

/* ---- What is known of transports by name, since the public API tells no capabilities ---- */

static bool always_calls_driver(const char *transport)
{
    return strcmp(transport, "cuda_ipc") == 0;
}

static bool may_call_driver_for_gpu_memory(const char *transport)
{
    return strcmp(transport, "ucx") == 0;
}

static bool needs_no_device(const char *transport)
{
    return strcmp(transport, "shm") == 0;
}

/* ---- Channels ---- */

static uint32_t rail_count(const ferry_coll *coll)
{
    return coll->ground.scratch.member < coll->ground.owners ? coll->blocks * coll->ground.islands : 0;
}

static int open_channel(const ferry_coll *coll, int peer, const char *transport, enum ferry_coll_tag tag,
                        uint32_t block, ferry_channel **channel)
{
    const int64_t nics = coll->options.nic_count;
    const int64_t threads = coll->options.proxy_threads;
    const enum ferry_side side = tag == FERRY_TAG_ASIDE ? FERRY_SIDE_HOST : coll->side;
    const ferry_channel_options options = {.tag = coll->first_tag + tag,
                                           .connection = block % (uint32_t)(nics > threads ? nics : threads),
                                           .poster = side,
                                           .waiter = side,
                                           .transport = transport};
    return ferry_channel_open(coll->comm, peer, &options, channel);
}

/* FERRY_ERR_UNSUPPORTED if it does not reach the peer, or only through the driver. */
static int try_transport(const ferry_coll *coll, int peer, const char *transport)
{
    ferry_channel *trial = NULL;
    const int status = open_channel(coll, peer, transport, FERRY_TAG_ASIDE, 0, &trial);
    if (status != FERRY_OK)
        return status;
    const bool needs_driver = always_calls_driver(ferry_channel_transport(trial));
    ferry_channel_close(trial);
    return needs_driver ? FERRY_ERR_UNSUPPORTED : FERRY_OK;
}

/*
 * cuda_ipc would have the proxy call CUDA even for host memory, so unless it is named, it is the last resort.
 * A broken network is passed over. A shortage is not, or the coll would keep a worse way for good.
 */
static int choose_transport(const ferry_coll *coll, int peer, const char **transport)
{
    *transport = coll->links.transport;
    if (coll->gpu < 0 || strcasecmp(*transport, "auto") != 0)
        return FERRY_OK;
    int status = try_transport(coll, peer, *transport);
    for (int i = 0; status == FERRY_ERR_UNSUPPORTED && ferry_transport_name(i); i++) {
        const char *name = ferry_transport_name(i);
        status = try_transport(coll, peer, name);
        if (status == FERRY_OK)
            *transport = name;
        else if (!needs_no_device(name))
            status = FERRY_ERR_UNSUPPORTED;
    }
    return status == FERRY_ERR_UNSUPPORTED ? FERRY_OK : status;
}

static int fill_table(const ferry_coll *coll, const void *to, const void *from, size_t bytes)
{
    if (ferry_coll_is_on_gpu(coll))
        return ferry_stream_fill(coll->gpu, coll->links.stream, (void *)to, from, bytes,
                                 ferry_deadline(coll->ground.scratch.timeout_ns));
    memcpy((void *)to, from, bytes);
    return FERRY_OK;
}

static int make_tables(ferry_coll *coll)
{
    struct ferry_coll_links *links = &coll->links;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t pipe_bytes = coll->ground.size * sizeof(struct ferry_far_pipe);
    void *tables = NULL;
    links->rails = calloc(rail_count(coll) + 1, sizeof(ferry_channel *));
    links->pipes = calloc(2 * (size_t)coll->ground.size, sizeof(ferry_channel *));
    if (!links->rails || !links->pipes)
        return ferry_fail_memory("collectives");
    links->table_bytes = pipe_bytes + rail_count(coll) * sizeof(ferry_port);
    int status =
        ferry_alloc(coll->comm, on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, links->table_bytes, &tables);
    links->tables = tables;
    return status == FERRY_OK && on_gpu ? ferry_stream_create(coll->gpu, &links->stream) : status;
}

static int open_rails(ferry_coll *coll)
{
    struct ferry_coll_ground *ground = &coll->ground;
    if (rail_count(coll) == 0)
        return FERRY_OK;
    ferry_port *ports = calloc(rail_count(coll), sizeof(*ports));
    int status = ports ? FERRY_OK : ferry_fail_memory("collectives");
    for (uint32_t rank = 0; rank < ground->size && status == FERRY_OK; rank++) {
        if (rank == ground->rank || coll->homes[rank].member != ground->scratch.member)
            continue;
        const char *transport = NULL;
        status = choose_transport(coll, (int)rank, &transport);
        for (uint32_t block = 0; block < coll->blocks && status == FERRY_OK; block++) {
            const uint32_t index = block * ground->islands + coll->homes[rank].island;
            status =
                open_channel(coll, (int)rank, transport, FERRY_TAG_RAIL, block, &coll->links.rails[index]);
            ports[index] = ferry_channel_port(coll->links.rails[index]);
            if (status == FERRY_OK && block == 0)
                status = ferry_team_tie(coll->scratch, coll->links.rails[index]);
        }
    }
    ground->rails = (const ferry_port *)(coll->links.tables + ground->size * sizeof(struct ferry_far_pipe));
    if (status == FERRY_OK)
        status = fill_table(coll, ground->rails, ports, rail_count(coll) * sizeof(*ports));
    free(ports);
    return status;
}

/* UCX may copy GPU memory by driver calls, unless the user vouches for its way. */
static bool could_go_direct(const ferry_coll *coll)
{
    const int64_t wish = coll->options.gpu_direct;
    bool could = ferry_coll_is_on_gpu(coll) && wish != FERRY_GPU_DIRECT_NO;
    for (uint32_t i = 0; i < rail_count(coll) && could; i++)
        could = !coll->links.rails[i] || wish != FERRY_AUTO ||
                !may_call_driver_for_gpu_memory(ferry_channel_transport(coll->links.rails[i]));
    return could;
}

static bool goes_direct(const ferry_coll *coll)
{
    for (uint32_t i = 0; i < rail_count(coll); i++) {
        ferry_region_info own, peers;
        if (coll->links.rails[i] &&
            (ferry_region_query(coll->links.region, coll->links.rails[i], &own, &peers) != FERRY_OK ||
             own.way == FERRY_WAY_STAGED || peers.way != FERRY_WAY_NETWORK))
            return false;
    }
    return true;
}

static int share_far_memory(ferry_coll *coll, enum ferry_memory_kind kind)
{
    struct ferry_coll_links *links = &coll->links;
    void *far = NULL;
    int status =
        ferry_coll_agree(coll->comm, ferry_alloc(coll->comm, kind, links->far_bytes, &far), NULL, NULL, 0);
    coll->ground.far = far;
    if (status == FERRY_OK)
        status = ferry_region_share(coll->comm, far, links->far_bytes, &links->region);
    coll->ground.far_ref = ferry_region_ref(links->region);
    return status;
}

static int release_far_memory(ferry_coll *coll)
{
    const int status = ferry_region_release(coll->links.region);
    if (status != FERRY_OK)
        return status;
    ferry_free(coll->ground.far);
    coll->links.region = NULL;
    coll->ground.far = NULL;
    return FERRY_OK;
}

int ferry_links_open(ferry_coll *coll)
{
    coll->links.far_bytes = ferry_layout_far(coll);
    int status = make_tables(coll);
    if (status == FERRY_OK)
        status = open_rails(coll);
    bool is_direct = status == FERRY_OK && could_go_direct(coll);
    status = ferry_coll_agree_on_flag(coll->comm, status, &is_direct);
    if (status == FERRY_OK && is_direct) {
        status = share_far_memory(coll, FERRY_MEMORY_GPU);
        is_direct = status == FERRY_OK && goes_direct(coll);
        if (status == FERRY_OK)
            status = ferry_coll_agree_on_flag(coll->comm, status, &is_direct);
        if (status == FERRY_OK && !is_direct)
            status = ferry_coll_agree(coll->comm, release_far_memory(coll), NULL, NULL, 0);
    }
    ferry_log(FERRY_LOG_DEBUG, "rank %u reaches other islands through %s memory", coll->ground.rank,
              is_direct ? "GPU" : "host");
    return status == FERRY_OK && !is_direct ? share_far_memory(coll, FERRY_MEMORY_HOST) : status;
}

int ferry_links_open_pipe(ferry_coll *coll, int peer)
{
    ferry_channel **channels = &coll->links.pipes[2 * peer];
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
    /* A peer that has gone takes no credits, and gives none, so either of its ports will do for them. */
    const struct ferry_far_pipe pipe = {
        ferry_channel_port(channels[0]), ferry_channel_port(channels[status == FERRY_OK]), {0, 0}};
    return fill_table(coll, (struct ferry_far_pipe *)coll->links.tables + peer, &pipe, sizeof(pipe));
}

int ferry_links_warn(const ferry_coll *coll, int peer, uint64_t alarm)
{
    ferry_channel *channel = NULL;
    const char *transport = NULL;
    int status = choose_transport(coll, peer, &transport);
    if (status == FERRY_OK)
        status = open_channel(coll, peer, transport, FERRY_TAG_ASIDE, 0, &channel);
    if (status != FERRY_OK)
        return status;
    const ferry_port port = ferry_channel_port(channel);
    ferry_put_inline(&port, coll->ground.far_ref, 0, alarm, sizeof(alarm));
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

int ferry_links_close(ferry_coll *coll)
{
    int status = close_all(coll->links.rails, rail_count(coll));
    if (status == FERRY_OK)
        status = close_all(coll->links.pipes, 2 * coll->ground.size);
    return status == FERRY_OK ? release_far_memory(coll) : status;
}

void ferry_links_free(ferry_coll *coll)
{
    struct ferry_coll_links *links = &coll->links;
    if (links->stream)
        ferry_stream_destroy(coll->gpu, links->stream);
    ferry_free(coll->ground.far);
    ferry_free(links->tables);
    free(links->rails);
    free(links->pipes);
}
