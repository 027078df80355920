#include "test/network/fixture.h"

struct end join(int rank)
{
    struct end end = {.rank = rank, .comm = job_join(rank), .memory = calloc(2, LARGE)};
    CHECK(end.memory);
    memset(end.memory, 1 + rank, LARGE);
    CHECK_OK(ferry_region_share(end.comm, end.memory, 2 * LARGE, &end.region));
    return end;
}

void leave(const struct end *end)
{
    CHECK_OK(ferry_barrier(end->comm));
    CHECK_OK(ferry_comm_destroy(end->comm));
    free(end->memory);
}

ferry_channel *open_to(const struct end *end, int peer)
{
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_channel_open(end->comm, peer, NULL, &channel));
    return channel;
}

int send_to(const struct end *end, ferry_channel *channel, uint64_t offset, uint64_t bytes)
{
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(end->region);
    return ferry_put_signal(&port, ref, LARGE + offset, ref, 0, bytes);
}

void exchange(const struct end *end, ferry_channel *channel, int peer)
{
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(send_to(end, channel, (uint64_t)end->rank * SMALL, SMALL));
    CHECK_OK(ferry_wait(&port, 1));
    CHECK_EQUAL(end->memory[LARGE + (peer + 1) * SMALL - 1], 1 + peer);
    CHECK_OK(ferry_flush(&port));
}

ferry_ticket send_in_vain(const struct end *end, ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    ferry_ticket ticket = {0};
    CHECK_OK(send_to(end, channel, 0, LARGE));
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, BRIEF_MS * 1000000ULL), FERRY_ERR_TIMEOUT);
    return ticket;
}

pid_t process_of(int rank, int wanted)
{
    const pid_t mine = getpid();
    pid_t all[JOB_MOST_RANKS];
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[wanted];
}

struct end join_on_node(int rank)
{
    nodes_enter(rank);
    return join(rank);
}

struct end join_with_data_wire(int rank)
{
    nodes_enter(rank);
    nodes_add_data_wire(rank);
    return join(rank);
}
