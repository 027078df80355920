/* Implements fixture.h. */
#include "test/network/fixture.h"

struct rank_state join(int rank)
{
    struct rank_state self = {.rank = rank, .comm = job_join(rank), .memory = calloc(2, LARGE)};
    CHECK(self.memory);
    memset(self.memory, 1 + rank, LARGE);
    CHECK_OK(ferry_region_share(self.comm, self.memory, 2 * LARGE, &self.region));
    return self;
}

void leave(const struct rank_state *self)
{
    CHECK_OK(ferry_barrier(self->comm));
    CHECK_OK(ferry_comm_destroy(self->comm));
    free(self->memory);
}

ferry_channel *open_to(const struct rank_state *self, int peer)
{
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_channel_open(self->comm, peer, NULL, &channel));
    return channel;
}

int send_to(const struct rank_state *self, ferry_channel *channel, uint64_t offset, uint64_t bytes)
{
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(self->region);
    return ferry_put_signal(&port, ref, LARGE + offset, ref, 0, bytes);
}

void exchange(const struct rank_state *self, ferry_channel *channel, int peer)
{
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(send_to(self, channel, (uint64_t)self->rank * SMALL, SMALL));
    CHECK_OK(ferry_wait(&port, 1));
    CHECK_EQUAL(self->memory[LARGE + (peer + 1) * SMALL - 1], 1 + peer);
    CHECK_OK(ferry_flush(&port));
}

ferry_ticket start_stalled_put(const struct rank_state *self, ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    ferry_ticket ticket = {0};
    CHECK_OK(send_to(self, channel, 0, LARGE));
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, BRIEF_MS * 1000000ULL), FERRY_ERR_TIMEOUT);
    return ticket;
}

struct rank_state join_on_node(int rank)
{
    nodes_enter(rank);
    return join(rank);
}

struct rank_state join_with_data_link(int rank)
{
    nodes_enter(rank);
    nodes_add_data_link(rank);
    return join(rank);
}
