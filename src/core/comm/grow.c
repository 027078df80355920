/*
 * A communicator of another's ranks and new ones. It starts from an id like any other, so the new ranks learn
 * nothing of the parent's key. Before that the parent's ranks share the id, and afterwards they agree on the
 * result, so that all of them are at the same call of the parent again.
 */
#include <stdlib.h>
#include <string.h>

#include "base/thread_pool.h"
#include "core/bootstrap/allgather.h"
#include "core/bootstrap/rendezvous.h"
#include "core/comm/lifecycle.h"

struct proposal {
    int32_t size, has_id;
    ferry_id id;
};

struct grow {
    ferry_comm *parent;
    ferry_id id;
    ferry_options options;
    struct ferry_pool_task monitor;
    atomic_bool has_agreed;
    struct ferry_error interruption; /* why the monitor has aborted the start */
};

/* ---- Sharing the id ---- */

static int compare(const ferry_comm *parent, const struct proposal *all, ferry_id *id)
{
    int first = FERRY_NONE;
    for (int rank = 0; rank < parent->size; rank++) {
        if (all[rank].size != all[0].size)
            return ferry_fail(FERRY_ERR_MISMATCH, "rank %d grows to %d ranks, and rank 0 to %d", rank,
                              all[rank].size, all[0].size);
        if (!all[rank].has_id)
            continue;
        first = first == FERRY_NONE ? rank : first;
        if (memcmp(&all[rank].id, &all[first].id, sizeof(*id)) != 0)
            return ferry_fail(FERRY_ERR_MISMATCH, "ranks %d and %d grow with different ids", first, rank);
    }
    if (first == FERRY_NONE)
        return ferry_fail(FERRY_ERR_ARGUMENT, "no rank has an id for the grow");
    *id = all[first].id;
    return FERRY_OK;
}

/* It succeeds on all of the parent's ranks, or on none. */
static int share_id(struct grow *grow, int status, const ferry_id *id, int size)
{
    const ferry_comm *parent = grow->parent;
    struct proposal mine = {.size = size, .has_id = id != NULL};
    struct proposal *all = calloc((size_t)parent->size, sizeof(*all));
    if (!all)
        return ferry_oob_allgather(parent->oob, ferry_fail_memory("a communicator"), NULL, NULL, 0);
    if (id)
        mine.id = *id;
    status = ferry_oob_allgather(parent->oob, status, &mine, all, sizeof(mine));
    if (status == FERRY_OK)
        status = compare(parent, all, &grow->id);
    free(all);
    return status;
}

/* ---- Starting ---- */

static int check_wanted(struct grow *grow)
{
    ferry_comm *parent = grow->parent;
    if (atomic_load(&parent->aborted))
        return ferry_fail_aborted();
    if (atomic_load(&parent->lifecycle->is_grow_cancelled))
        return ferry_fail(FERRY_ERR_ABORTED, "rank %d has cancelled the grow", parent->rank);
    /* After the agreement, a rank that has started may destroy the parent. The flag is set before it. */
    const int status = ferry_oob_check_split(parent->oob);
    return atomic_load(&grow->has_agreed) ? FERRY_OK : status;
}

/*
 * The rendezvous would wait until the deadline for a rank that has failed or exited before it got there. The
 * parent's sockets show that at once. The abort is repeated, since the start opens several sets of sockets.
 */
static void monitor(void *context, bool is_readable)
{
    struct grow *grow = context;
    (void)is_readable;
    ferry_error_keep(&grow->interruption, check_wanted(grow));
    if (grow->interruption.status != FERRY_OK)
        ferry_id_abort(&grow->id);
}

/* A rank that has only seen another one leave the start takes the cause from the others, if they know it. */
static int agree(void *context, int status)
{
    struct grow *grow = context;
    struct ferry_error own = {FERRY_OK, ""};
    bool has_effect[FERRY_MAX_RANKS];
    const bool is_effect = status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_REMOTE ||
                           (status == FERRY_ERR_ABORTED && grow->interruption.status != status);
    ferry_error_keep(&own, status);
    atomic_store(&grow->has_agreed, true);
    status = ferry_oob_allgather(grow->parent->oob, is_effect ? FERRY_OK : status, &is_effect, has_effect,
                                 sizeof(is_effect));
    if (own.status != FERRY_OK)
        return is_effect && status != FERRY_OK ? status : ferry_error_raise(&own);
    for (int rank = 0; rank < grow->parent->size && status == FERRY_OK; rank++)
        if (has_effect[rank])
            status = ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has seen another rank leave the grow", rank);
    return status;
}

static int start(struct grow *grow, int size, ferry_comm **child)
{
    struct ferry_error error = {FERRY_OK, ""};
    const struct ferry_parent parent = {grow->parent, agree, grow};
    grow->monitor = (struct ferry_pool_task){.run = monitor, .context = grow, .fd = -1};
    ferry_error_keep(&error, ferry_pool_add(&grow->monitor));
    if (error.status == FERRY_OK)
        ferry_error_keep(&error, ferry_comm_start_by_id(&grow->id, grow->parent->rank, size, parent,
                                                        &grow->options, child));
    ferry_pool_remove(&grow->monitor);
    const bool was_interrupted =
        error.status != FERRY_OK && grow->interruption.status != FERRY_OK &&
        (error.status == FERRY_ERR_ABORTED || grow->interruption.status == FERRY_ERR_ABORTED);
    return ferry_error_raise(was_interrupted ? &grow->interruption : &error);
}

static int check_arguments(const ferry_comm *parent, const ferry_id *id, int size, ferry_comm **child)
{
    if (!child)
        return ferry_fail_null("child");
    if (size <= parent->size || size > FERRY_MAX_RANKS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "size is %d; allowed: more than the parent's %d, and up to %d",
                          size, parent->size, FERRY_MAX_RANKS);
    return id ? ferry_id_check(id) : FERRY_OK;
}

int ferry_comm_grow(ferry_comm *parent, const ferry_id *id, int size, const ferry_options *options,
                    ferry_comm **child)
{
    FERRY_RANGE(parent, "ferry_comm_grow");
    if (child)
        *child = NULL;
    int status = ferry_comm_check_alive(parent);
    if (status != FERRY_OK)
        return status;
    struct grow grow = {.parent = parent};
    struct ferry_error error = {FERRY_OK, ""};
    atomic_store(&parent->lifecycle->is_grow_cancelled, false);
    status = check_arguments(parent, id, size, child);
    if (status == FERRY_OK)
        status = ferry_child_options(parent, options, &grow.options);
    ferry_begin_child(parent);
    status = share_id(&grow, status, id, size);
    const bool has_begun = status == FERRY_OK;
    if (has_begun)
        status = start(&grow, size, child);
    ferry_oob_end_split(parent->oob, status);
    if (has_begun && !atomic_load(&grow.has_agreed))
        status = agree(&grow, status);
    ferry_error_keep(&error, status);
    /* So that a new rank which comes late is refused, and does not wait for the others. */
    if (has_begun && status != FERRY_OK)
        ferry_id_abort(&grow.id);
    for (int rank = 0; status == FERRY_OK && child && *child && rank < parent->size; rank++)
        (*child)->peer_infos[rank].info.parent_rank = rank;
    return ferry_error_raise(&error);
}

int ferry_comm_cancel_grow(ferry_comm *parent)
{
    const int status = ferry_comm_check_process(parent);
    if (status == FERRY_OK)
        atomic_store(&parent->lifecycle->is_grow_cancelled, true);
    return status;
}
