/* Implements added_peer.h. */
#include "test/startup/added_peer.h"

enum { HALF = SIDE_BYTES / 2, REGION_TAG = 77 };

ferry_comm *comm_alone(void)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    return comm;
}

ferry_address_blob address_of(ferry_comm *comm)
{
    ferry_address_blob blob;
    CHECK_OK(ferry_address_export(comm, &blob));
    return blob;
}

int add_peer(ferry_comm *comm, ferry_address_blob blob)
{
    int peer = -1;
    CHECK_OK(ferry_peer_add(comm, &blob, &peer));
    return peer;
}

ferry_address_blob swap_addresses(ferry_comm *comm, int rank)
{
    const ferry_address_blob mine = address_of(comm);
    ferry_address_blob all[2];
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[1 - rank];
}

struct side side_create(ferry_comm *comm, bool is_staged)
{
    struct side side = {.comm = comm, .is_staged = is_staged};
    if (is_staged)
        side.memory = calloc(1, SIDE_BYTES);
    else
        CHECK_OK(ferry_alloc(comm, FERRY_MEMORY_HOST, SIDE_BYTES, (void **)&side.memory));
    CHECK_OK(ferry_region_register(comm, side.memory, SIDE_BYTES, &side.own));
    return side;
}

void side_destroy(struct side *side)
{
    CHECK_OK(ferry_comm_destroy(side->comm));
    if (side->is_staged)
        free(side->memory);
    else
        CHECK_OK(ferry_free(side->memory));
}

void side_send_region(struct side *side, int peer)
{
    ferry_region_blob blob;
    side->peer = peer;
    CHECK_OK(ferry_region_export(side->own, &blob));
    CHECK_OK(ferry_send(side->comm, peer, REGION_TAG, &blob, sizeof(blob)));
}

void side_connect(struct side *side)
{
    ferry_region_blob blob;
    CHECK_OK(ferry_recv(side->comm, side->peer, REGION_TAG, &blob, sizeof(blob), NULL));
    CHECK_OK(ferry_region_import(side->comm, &blob, &side->theirs));
    CHECK_OK(ferry_channel_open(side->comm, side->peer, NULL, &side->channel));
    side->port = ferry_channel_port(side->channel);
}

void side_put(struct side *side, unsigned char fill)
{
    memset(side->memory, fill, HALF);
    CHECK_OK(ferry_put_signal(&side->port, ferry_region_ref(side->theirs), HALF, ferry_region_ref(side->own),
                              0, HALF));
}

/* ThreadSanitizer cannot see an ordering that passes through another process, but it does see the proxy's
 * lock. */
static void sync_with_proxy(const struct side *side)
{
    ferry_counters counters;
    if (TEST_IS_SANITIZED)
        CHECK_OK(ferry_counters_query(side->comm, &counters));
}

void side_check(struct side *side, unsigned char fill)
{
    CHECK_OK(ferry_wait(&side->port, 1));
    sync_with_proxy(side);
    for (int i = HALF; i < SIDE_BYTES; i++)
        CHECK_EQUAL(side->memory[i], fill);
}

void side_exchange(struct side *side, int peer, unsigned char fill)
{
    side_send_region(side, peer);
    side_connect(side);
    side_put(side, fill);
    side_check(side, fill);
    CHECK_OK(ferry_flush(&side->port));
}

void side_drop(struct side *side)
{
    CHECK_OK(ferry_peer_drop(side->comm, side->peer));
    CHECK_OK(ferry_region_release(side->theirs));
}
