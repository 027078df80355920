/* Fault injection scenarios in which two ranks use memory, regions, channels and added peers. */
#include <ferry/device.h>
#include <ferry/memory.h>
#include <ferry/team.h>

#include "test/faults/data.h"
#include "test/faults/scenarios.h"

/* A failed open may have taken its place in the order of its tag, and the peer may not have opened at all. */
static uint32_t tag_of(const struct rank *rank, uint32_t number)
{
    return 10 * rank->pass + number;
}

static void open_port(struct rank *rank, int peer, ferry_channel_options options, ferry_channel **channel)
{
    options.tag = tag_of(rank, options.tag);
    options.poster = options.poster ? options.poster : FERRY_SIDE_HOST;
    options.waiter = options.waiter ? options.waiter : FERRY_SIDE_HOST;
    /* One after the other, so that each rank is both the first and the second to open. */
    STEP(rank, (int)options.tag % 2 == rank->id ? ferry_channel_open(rank->comm, peer, &options, channel)
                                                : FERRY_OK);
    STEP(rank, !*channel ? ferry_channel_open(rank->comm, peer, &options, channel) : FERRY_OK);
}

static int put_and_wait(ferry_channel *channel, const ferry_region *to, const ferry_region *from)
{
    const ferry_port port = ferry_channel_port(channel);
    int status = ferry_put_signal(&port, ferry_region_ref(to), HALF, ferry_region_ref(from), 0, HALF);
    if (status == FERRY_OK)
        status = ferry_flush(&port);
    return explained(channel, status == FERRY_OK ? ferry_wait(&port, 1) : status);
}

static void exchange(struct rank *rank, ferry_channel *channel, const ferry_region *to,
                     const ferry_region *from, void *buffer)
{
    data_fill(rank, buffer);
    STEP(rank, FERRY_OK);
    TRANSFER(rank, put_and_wait(channel, to, from));
    data_check(rank, buffer, rank->previous);
}

static void import(struct rank *rank, const ferry_region *own, ferry_region **peers)
{
    ferry_region_blob blob = {{0}};
    ferry_region_blob blobs[MOST_RANKS];
    STEP(rank, ferry_region_export(own, &blob));
    ranks_gather(rank, &blob, blobs, sizeof(blob));
    STEP(rank, ferry_region_import(rank->comm, &blobs[rank->next], peers));
}

/* ---- Port channels ---- */

static int signal_back(void *context, ferry_channel *channel, const ferry_payload *payload,
                       ferry_ticket ticket)
{
    (void)context;
    (void)payload;
    (void)ticket;
    return ferry_handler_signal(channel);
}

static int call_and_wait(ferry_channel *channel, ferry_port_table table, int peer, ferry_handler handler)
{
    const ferry_port *port = ferry_port_find(&table, peer, 0);
    ferry_ticket ticket;
    int status = ferry_call(port, handler, &(ferry_payload){{0}}, &ticket);
    return explained(channel, status == FERRY_OK ? ferry_wait(port, 1) : status);
}

static void use_table_and_handler(struct rank *rank, ferry_channel *channel, enum ferry_side side)
{
    ferry_port_table table = {.ports = NULL};
    ferry_handler handler = {0};
    STEP(rank, ferry_port_table_create(rank->comm, &channel, 1, side, &table));
    STEP(rank, ferry_handler_add(rank->comm, signal_back, NULL, &handler));
    STEP(rank, side == FERRY_SIDE_HOST ? call_and_wait(channel, table, rank->next, handler) : FERRY_OK);
    UNDO(rank, handler.id != 0 ? ferry_handler_remove(rank->comm, handler) : FERRY_OK);
    UNDO(rank, ferry_port_table_destroy(rank->comm, table));
}

/* The first region comes before the first connection, and the others after it. */
void use_channels(struct rank *rank)
{
    const enum ferry_side usual = has_gpu(rank) ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    void *buffers[2] = {NULL};
    ferry_region *shared = NULL, *own = NULL, *peers = NULL;
    ferry_channel *channels[3] = {NULL};
    STEP(rank, ferry_alloc(rank->comm, usual_kind(rank), BUFFER_BYTES, &buffers[0]));
    TOGETHER(rank, ferry_region_share(rank->comm, buffers[0], BUFFER_BYTES, &shared));
    open_port(rank, rank->next, (ferry_channel_options){.tag = 0}, &channels[0]);
    exchange(rank, channels[0], shared, shared, buffers[0]);

    STEP(rank, ferry_alloc_on(has_gpu(rank) ? 0 : FERRY_NONE, FERRY_MEMORY_HOST, BUFFER_BYTES, &buffers[1]));
    STEP(rank, ferry_region_register(rank->comm, buffers[1], BUFFER_BYTES, &own));
    import(rank, own, &peers);
    open_port(rank, rank->next, (ferry_channel_options){.tag = 1, .share_semaphore = channels[0]},
              &channels[1]);
    exchange(rank, channels[1], peers, own, buffers[1]);
    use_table_and_handler(rank, channels[0], FERRY_SIDE_HOST);

    const ferry_channel_options other = {.tag = 2, .connection = 1, .poster = usual, .waiter = usual};
    open_port(rank, rank->next, other, &channels[2]);
    use_table_and_handler(rank, channels[2], usual);
    STEP(rank, ferry_proxy_stop(rank->comm));
    UNDO(rank, ferry_proxy_start(rank->comm));

    for (int i = 0; i < 3; i++)
        UNDO(rank, ferry_channel_close(channels[i]));
    UNDO(rank, ferry_region_release(rank->id == 0 ? own : peers));
    UNDO(rank, ferry_region_release(rank->id == 0 ? peers : own));
    UNDO(rank, ferry_region_release(shared));
    UNDO(rank, ferry_free(buffers[0]));
    UNDO(rank, ferry_free(buffers[1]));
}

/* ---- Memory that the application brings ---- */

static void share_foreign(struct rank *rank, ferry_channel *channel, enum memory_kind kind)
{
    void *buffer = foreign_alloc(kind);
    ferry_region *region = NULL;
    TOGETHER(rank, ferry_region_share(rank->comm, buffer, BUFFER_BYTES, &region));
    exchange(rank, channel, region, region, buffer);
    UNDO(rank, ferry_region_release(region));
    foreign_free(kind, buffer);
}

void use_foreign_memory(struct rank *rank)
{
    ferry_channel *channel = NULL;
    open_port(rank, rank->next, (ferry_channel_options){.tag = 0}, &channel);
    for (int kind = 0; kind < (has_gpu(rank) ? MEMORY_FABRIC_SEGMENTS : 1) && !rank->has_failed; kind++)
        share_foreign(rank, channel, (enum memory_kind)kind);
    UNDO(rank, ferry_channel_close(channel));
}

/* ---- Memory channels ---- */

static int store_and_wait(ferry_channel *channel, const void *buffer)
{
    const ferry_memory_port port = ferry_memory_channel_port(channel);
    int status = ferry_memory_put(&port, (ferry_crew){0, 1}, HALF, buffer, HALF);
    if (status == FERRY_OK)
        status = ferry_memory_signal(&port);
    return explained(channel, status == FERRY_OK ? ferry_memory_wait(&port, 1) : status);
}

/* Memory that a fault has left staged cannot be mapped, and the error must still lead to that fault. */
static void map_for(struct rank *rank, enum ferry_side side)
{
    const ferry_memory_channel_options options = {.tag = tag_of(rank, side), .side = side};
    const bool on_host = side == FERRY_SIDE_HOST;
    void *buffer = NULL;
    ferry_region *region = NULL;
    ferry_channel *channel = NULL;
    ferry_view view = {NULL, 0};
    STEP(rank,
         ferry_alloc(rank->comm, on_host ? FERRY_MEMORY_HOST : FERRY_MEMORY_GPU, BUFFER_BYTES, &buffer));
    TOGETHER(rank, ferry_region_share(rank->comm, buffer, BUFFER_BYTES, &region));
    data_fill(rank, buffer);
    STEP(rank, ferry_region_map(region, rank->next, side, &view));
    STEP(rank, ferry_memory_channel_open(rank->comm, rank->next, region, &options, &channel));
    STEP(rank, on_host ? store_and_wait(channel, buffer) : FERRY_OK);
    if (on_host) {
        data_check(rank, buffer, rank->previous);
        data_check(rank, view.base, rank->id);
    }
    STEP(rank, FERRY_OK);
    UNDO(rank, ferry_channel_close(channel));
    UNDO(rank, view.base ? ferry_region_unmap(region, rank->next) : FERRY_OK);
    UNDO(rank, ferry_region_release(region));
    UNDO(rank, ferry_free(buffer));
}

/* A kernel's words are zeroed for their second use. */
void use_memory_channels(struct rank *rank)
{
    map_for(rank, FERRY_SIDE_HOST);
    for (int use = 0; use < 2 && has_gpu(rank); use++)
        map_for(rank, FERRY_SIDE_KERNEL);
}

/* ---- Added peers. Each rank has a second communicator, of itself alone. ---- */

static void exchange_with_added_peer(struct rank *alone)
{
    ferry_address_blob blob = {{0}};
    ferry_address_blob blobs[MOST_RANKS];
    ferry_region *own = NULL, *peers = NULL;
    ferry_channel *channel = NULL;
    void *buffer = NULL;
    int peer = FERRY_NONE;
    STEP(alone, ferry_address_export(alone->comm, &blob));
    ranks_gather(alone, &blob, blobs, sizeof(blob));
    STEP(alone, ferry_peer_add(alone->comm, &blobs[alone->next], &peer));
    STEP(alone, ferry_alloc(alone->comm, usual_kind(alone), BUFFER_BYTES, &buffer));
    STEP(alone, ferry_region_register(alone->comm, buffer, BUFFER_BYTES, &own));
    open_port(alone, peer, (ferry_channel_options){.tag = 0}, &channel);
    import(alone, own, &peers);
    exchange(alone, channel, peers, own, buffer);
    for (int id = 0; id < alone->size; id++)
        UNDO(alone, alone->id == id && peer != FERRY_NONE ? ferry_peer_drop(alone->comm, peer) : FERRY_OK);
    UNDO(alone, ferry_region_release(peers));
    UNDO(alone, ferry_region_release(own));
    UNDO(alone, ferry_free(buffer));
}

void use_added_peers(struct rank *rank)
{
    ferry_comm *parent = rank->comm;
    STEP(rank, ferry_comm_split(parent, rank->id, 0, NULL, &rank->comm));
    if (!rank->has_failed)
        exchange_with_added_peer(rank);
    UNDO(rank, ferry_comm_destroy(rank->comm == parent ? NULL : rank->comm));
    rank->comm = parent;
}

/* ---- Objects that are left for the communicator's teardown ---- */

void leave_everything(struct rank *rank)
{
    void *buffer = NULL;
    ferry_region *region = NULL;
    ferry_channel *channel = NULL, *to_team = NULL;
    ferry_team *team = NULL;
    ferry_port_table table;
    ferry_handler handler;
    STEP(rank, ferry_alloc(rank->comm, usual_kind(rank), BUFFER_BYTES, &buffer));
    TOGETHER(rank, ferry_region_share(rank->comm, buffer, BUFFER_BYTES, &region));
    open_port(rank, rank->next, (ferry_channel_options){.tag = 0}, &channel);
    exchange(rank, channel, region, region, buffer);
    STEP(rank, ferry_port_table_create(rank->comm, &channel, 1, FERRY_SIDE_AUTO, &table));
    STEP(rank, ferry_handler_add(rank->comm, signal_back, NULL, &handler));
    TOGETHER(rank, ferry_team_create(rank->comm, BUFFER_BYTES, NULL, &team));
    STEP(rank, ferry_team_channel_open(team, NULL, &to_team));
    UNDO(rank, ferry_free(buffer));
}

/* The wait ends only if the abort notice arrives. */
static int await_abort(ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    const int status = ferry_wait(&port, 1);
    CHECK(status != FERRY_OK);
    return status == FERRY_ERR_PEER_GONE ? FERRY_OK : explained(channel, status);
}

void abort_everything(struct rank *rank)
{
    ferry_channel *channel = NULL;
    leave_everything(rank);
    open_port(rank, rank->next, (ferry_channel_options){.tag = 1}, &channel);
    STEP(rank, rank->id == 0 ? ferry_comm_abort(rank->comm) : await_abort(channel));
}
