/*
 * Suspending and resuming. Each is a list of steps, and the ranks agree after every step, so all succeed or
 * all go back to where they were. Nothing is given back before the last step of a suspend that can fail.
 */
#include <stdlib.h>

#include <ferry/suspend.h>

#include "base/sized.h"
#include "core/bootstrap/allgather.h"
#include "core/channel/channel.h"
#include "core/comm/lifecycle.h"
#include "core/staging/staging.h"
#include "core/team/team.h"
#include "device/user_stream.h"
#include "proxy/fanout.h"
#include "proxy/gate.h"

typedef int step_fn(ferry_comm *comm, uint64_t deadline);

static int run_steps(ferry_comm *comm, step_fn *const *steps, size_t count)
{
    int status = FERRY_OK;
    for (size_t i = 0; i < count && status == FERRY_OK; i++)
        status = ferry_oob_allgather(comm->oob, steps[i](comm, ferry_comm_deadline(comm)), NULL, NULL, 0);
    return status;
}

/* The first agreement. It carries a byte, so that a rank in a barrier does not pass for one in here. */
static int enter(ferry_comm *comm, int status)
{
    char *all = malloc((size_t)comm->size);
    if (status == FERRY_OK)
        status = all ? ferry_teams_check_in_use(comm) : ferry_fail_memory("an agreement");
    status = ferry_oob_allgather(comm->oob, status, "", all, 1);
    free(all);
    return status;
}

/* ---- The proxy ---- */

static void set_proxy_suspended(ferry_comm *comm, bool is_suspended)
{
    ferry_proxy_lock(comm->proxy);
    comm->proxy->is_suspended = is_suspended;
    ferry_gates_follow_proxy(comm->proxy);
    ferry_proxy_unlock(comm->proxy);
}

static bool is_idle(const void *argument)
{
    const struct ferry_proxy *proxy = argument;
    const struct ferry_proxy_channel *channel;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (channel->first || (channel->fanout && !ferry_fanout_is_settled(channel->fanout)))
            return false;
    return ferry_gates_are_settled(proxy);
}

/* ---- Suspending ---- */

/* They take no part in the call, and may be using the memory. */
static int check_no_added_peers(const ferry_comm *comm)
{
    for (int peer = comm->size; peer < comm->peer_count; peer++)
        if (comm->peers[peer].added_state != FERRY_ADDED_PEER_VACANT)
            return ferry_fail(FERRY_ERR_ARGUMENT,
                              "a communicator with added peers cannot be suspended: first drop peer %d",
                              peer);
    return FERRY_OK;
}

static int drain(ferry_comm *comm, uint64_t deadline)
{
    static const char doing[] = "suspending the communicator";
    int status = comm->gpu >= 0 ? ferry_gpu_wait(comm->gpu) : FERRY_OK;
    deadline = MAX(ferry_comm_deadline(comm), deadline); /* the wait for the GPU does not count */
    if (status == FERRY_OK)
        status = ferry_comm_catch_up(comm, doing, deadline);
    if (status != FERRY_OK)
        return status;
    set_proxy_suspended(comm, true);
    ferry_proxy_lock(comm->proxy);
    status = ferry_proxy_await(comm->proxy, is_idle, comm->proxy, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

static int save(ferry_comm *comm, uint64_t deadline)
{
    return ferry_buffers_save(comm, comm->stream, deadline);
}

static void unmap_peers_buffers(struct ferry_connection *connection)
{
    struct ferry_staging_initiator *initiator = connection->proxy.initiators[FERRY_STAGING_ON_GPU];
    ferry_memory_suspend(&connection->gpu_words);
    if (initiator)
        ferry_memory_suspend(&initiator->target_area);
}

/*
 * It also undoes any part of a resume, except for multicast. Memory that a NIC may still hold stays, and a
 * resume uses it again.
 */
static void give_back(ferry_comm *comm)
{
    for (int peer = 0; peer < comm->size; peer++) {
        ferry_memory_release(&comm->connections->peers[peer].access.words);
        for (struct ferry_connection *next = comm->connections->peers[peer].first; next; next = next->next)
            unmap_peers_buffers(next);
    }
    int status = ferry_regions_suspend(comm, ferry_comm_deadline(comm));
    if (status == FERRY_OK && comm->gpu_words) {
        ferry_keys_forget_buffer(comm, comm->gpu_words);
        status = ferry_keys_settle(comm, ferry_comm_deadline(comm));
    }
    if (status == FERRY_OK)
        ferry_buffers_unback(comm);
    else if (status != FERRY_ERR_ABORTED)
        ferry_log(FERRY_LOG_WARN, "rank %d is suspended, but keeps its GPU memory: %s", comm->rank,
                  ferry_last_error());
}

int ferry_comm_suspend(ferry_comm *comm)
{
    static step_fn *const steps[] = {drain, save};
    FERRY_RANGE(comm, "ferry_comm_suspend");
    int status = ferry_comm_check_not_ended(comm);
    if (status != FERRY_OK)
        return status;
    if (comm->is_suspended)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the communicator is suspended already");
    status = enter(comm, check_no_added_peers(comm));
    if (status == FERRY_OK)
        status = run_steps(comm, steps, FERRY_COUNT(steps));
    if (status != FERRY_OK) {
        ferry_buffers_free_copies(comm);
        set_proxy_suspended(comm, false);
        return status;
    }
    comm->lifecycle->suspended_bytes = ferry_buffers_bytes(comm);
    comm->is_suspended = true;
    /* A rank that has missed the last result goes on, and may use this rank's multicast bindings. */
    const bool all_are_suspended = ferry_oob_allgather(comm->oob, FERRY_OK, NULL, NULL, 0) == FERRY_OK;
    if (all_are_suspended)
        ferry_teams_release_multicast(comm);
    give_back(comm);
    /* The memory is free only once the peers have unmapped it. If one has gone, the resume will say so. */
    if (all_are_suspended)
        ferry_oob_allgather(comm->oob, FERRY_OK, NULL, NULL, 0);
    return FERRY_OK;
}

/* ---- Resuming ---- */

static int restore(ferry_comm *comm, uint64_t deadline)
{
    int status = ferry_buffers_restore(comm, comm->stream, deadline);
    if (status == FERRY_OK)
        status = ferry_regions_register_again(comm, deadline);
    return status == FERRY_OK ? ferry_teams_create_multicast(comm) : status;
}

static int attach(ferry_comm *comm, uint64_t deadline)
{
    int status = ferry_regions_attach_again(comm, deadline);
    for (int peer = 0; peer < comm->size; peer++)
        for (struct ferry_connection *next = comm->connections->peers[peer].first; next; next = next->next) {
            if (status == FERRY_OK)
                status = ferry_semaphores_resume(comm, next, deadline);
            if (status == FERRY_OK)
                status = ferry_staging_resume(comm, next, deadline);
        }
    return status == FERRY_OK ? ferry_teams_enter_multicast(comm, deadline) : status;
}

/* The driver blocks in these until every member has entered the multicast object. */
static int bind_teams(ferry_comm *comm, uint64_t deadline)
{
    int status = ferry_teams_resume(comm, deadline);
    /* The collectives count on their dense packets' parts being clear between calls. */
    if (status == FERRY_OK)
        status = ferry_buffers_zero_extensions(comm, comm->stream, deadline);
    return status == FERRY_OK ? ferry_teams_map_multicast(comm) : status;
}

/* A new connection tries the fabric handle of the peer's `gpu_words`, which have new memory now. */
static int exchange_samples(ferry_comm *comm)
{
    struct ferry_part own = {.fd = -1};
    struct ferry_segment *all = calloc((size_t)comm->size, sizeof(*all));
    const struct ferry_buffer *words = comm->options.nvlink_fabric ? comm->gpu_words : NULL;
    int status = all ? ferry_buffer_part(words, 0, &own) : ferry_fail_memory("an agreement");
    ferry_close(&own.fd);
    status = ferry_oob_allgather(comm->oob, status, &own.segment, all, sizeof(*all));
    for (int rank = 0; all && rank < comm->size && status == FERRY_OK; rank++)
        comm->peer_infos[rank].locality.sample = all[rank];
    free(all);
    return status;
}

int ferry_comm_resume(ferry_comm *comm)
{
    static step_fn *const steps[] = {restore, attach, bind_teams};
    FERRY_RANGE(comm, "ferry_comm_resume");
    struct ferry_error error = {FERRY_OK, ""};
    int status = ferry_comm_check_not_ended(comm);
    if (status != FERRY_OK)
        return status;
    if (!comm->is_suspended)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the communicator is not suspended");
    status = enter(comm, FERRY_OK);
    if (status != FERRY_OK)
        return status;
    ferry_teams_release_multicast(comm); /* all are suspended, which an earlier call may not have known */
    status = run_steps(comm, steps, FERRY_COUNT(steps));
    /* If the last agreement fails here, other ranks may have resumed, and be using the bindings. */
    const bool is_last = status == FERRY_OK;
    if (is_last)
        status = exchange_samples(comm);
    if (status != FERRY_OK) {
        ferry_error_keep(&error, status);
        if (!is_last)
            ferry_teams_release_multicast(comm);
        give_back(comm);
        return ferry_error_raise(&error);
    }
    ferry_buffers_free_copies(comm);
    set_proxy_suspended(comm, false);
    comm->is_suspended = false;
    return FERRY_OK;
}

/* ---- Statistics ---- */

static uint64_t persistent_bytes(ferry_comm *comm)
{
    if (comm->gpu < 0)
        return 0;
    return ferry_sync_pool_bytes(&comm->gpu_slots) +
           ferry_sync_pool_bytes(&comm->channels->gate_pools[true]) +
           ferry_sync_pool_bytes(&comm->channels->poster_pools[true]) +
           comm->proxy->config.threads * sizeof(struct ferry_ring_producers);
}

int ferry_comm_memory_query_sized(ferry_comm *comm, ferry_comm_memory *memory, size_t size)
{
    const int status = memory ? ferry_comm_check_process(comm) : ferry_fail_null("memory");
    if (status != FERRY_OK)
        return status;
    const bool is_suspended = comm->is_suspended;
    const ferry_comm_memory all = {is_suspended ? comm->lifecycle->suspended_bytes
                                                : ferry_buffers_bytes(comm),
                                   persistent_bytes(comm), is_suspended};
    ferry_copy_sized(memory, size, &all, sizeof(all));
    return FERRY_OK;
}
