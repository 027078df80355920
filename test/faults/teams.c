/*
 * Fault injection scenarios for teams and collectives. The mock driver runs no kernel, so the host posts and
 * reduces.
 */
#include <ferry/collective.h>
#include <ferry/device.h>
#include <ferry/suspend.h>
#include <ferry/team_extension.h>

#include "test/faults/data.h"
#include "test/faults/scenarios.h"

/* Rank 0 puts to all. */
static int broadcast(const struct rank *rank, const ferry_team *team, ferry_channel *channel)
{
    const ferry_ref ref = ferry_team_ref(team);
    ferry_channel *from_root = ferry_team_channel_member(channel, 0);
    const ferry_port port = ferry_channel_port(channel);
    const ferry_port roots = ferry_channel_port(from_root);
    int status = rank->id == 0 ? ferry_put_signal(&port, ref, HALF, ref, 0, HALF) : FERRY_OK;
    if (status == FERRY_OK && rank->id == 0)
        status = ferry_flush(&port);
    return status == FERRY_OK ? explained(from_root, ferry_wait(&roots, 1)) : explained(channel, status);
}

/* With multicast, the second team shares the object of the first. */
void use_teams(struct rank *rank)
{
    const ferry_channel_options by_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_team *first = NULL, *second = NULL;
    ferry_channel *channel = NULL;
    ferry_team_info info = {.buffer = NULL};
    TOGETHER(rank, ferry_team_create(rank->comm, BUFFER_BYTES, NULL, &first));
    TOGETHER(rank, ferry_team_create(rank->comm, BUFFER_BYTES, NULL, &second));
    STEP(rank, ferry_team_query(second, &info));
    data_fill(rank, info.buffer);
    STEP(rank, ferry_team_channel_open(second, &by_host, &channel));
    TRANSFER(rank, broadcast(rank, second, channel));
    data_check(rank, info.buffer, 0);
    UNDO(rank, ferry_team_destroy(first));
    UNDO(rank, ferry_team_destroy(second));
}

static void reduce_and_check(struct rank *rank, ferry_coll *coll)
{
    enum { COUNT = 100 };
    int32_t values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i + rank->id;
    STEP(rank, ferry_coll_allreduce(coll, values, values, COUNT, FERRY_I32, FERRY_SUM, NULL));
    for (int i = 0; i < COUNT && !rank->has_failed; i++)
        CHECK_EQUAL(values[i], rank->size * i + rank->size * (rank->size - 1) / 2);
}

/* Between islands, the first transfer opens channels. */
static void pass_on_and_check(struct rank *rank, ferry_coll *coll)
{
    int from = FERRY_NONE;
    const ferry_transfer transfers[] = {{rank->next, false, &rank->id, sizeof(int)},
                                        {rank->previous, true, &from, sizeof(int)}};
    STEP(rank, ferry_coll_exchange(coll, transfers, 2, NULL));
    CHECK(rank->has_failed || from == rank->previous);
}

static void use_coll(struct rank *rank, enum ferry_side side)
{
    const ferry_coll_options options = {.side = side};
    ferry_coll *coll = NULL;
    ferry_team *team = NULL;
    TOGETHER(rank, ferry_coll_create(rank->comm, &options, &coll));
    TOGETHER(rank, ferry_coll_register(coll, NULL, BUFFER_BYTES, &team));
    if (side == FERRY_SIDE_HOST) {
        reduce_and_check(rank, coll);
        pass_on_and_check(rank, coll);
    }
    UNDO(rank, ferry_team_destroy(team));
    UNDO(rank, ferry_coll_destroy(coll));
}

void use_collectives(struct rank *rank)
{
    use_coll(rank, has_gpu(rank) ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST);
}

/* The put crosses the resume's mappings and multicast object. */
void suspend_and_resume(struct rank *rank)
{
    const ferry_channel_options by_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_team *team = NULL;
    ferry_channel *channel = NULL;
    ferry_team_info info = {.buffer = NULL};
    TOGETHER(rank, ferry_team_create_extensible(rank->comm, BUFFER_BYTES, 1, NULL, &team));
    STEP(rank, ferry_team_extend(team));
    STEP(rank, ferry_team_query(team, &info));
    data_fill(rank, info.buffer);
    STEP(rank, ferry_team_channel_open(team, &by_host, &channel));
    TOGETHER(rank, ferry_comm_suspend(rank->comm));
    TOGETHER(rank, ferry_comm_resume(rank->comm));
    if (ferry_comm_check_resumed(rank->comm) != FERRY_OK)
        UNDO(rank, ferry_comm_resume(rank->comm));
    TRANSFER(rank, broadcast(rank, team, channel));
    data_check(rank, info.buffer, 0);
    UNDO(rank, ferry_team_destroy(team));
}
