/* Growing a communicator. One of its ranks, the coordinator, makes the id by which the new ranks join. */
#include <stdlib.h>
#include <string.h>

#include "nccl/group.h"
#include "nccl/settings.h"
#include "nccl/start.h"

/* As in NCCL, a revoked communicator may grow. */
static int hold_parent(ncclComm_t comm)
{
    const int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_CONNECTED);
    if (status != FERRY_OK || !comm->is_suspended)
        return status;
    ferry_nccl_comm_release(comm);
    return ferry_nccl_fail_suspended();
}

/* ---- The id. The coordinator keeps it, since it need not pass it to ncclCommGrow(). ---- */

static bool take_id(ncclComm_t comm, ferry_id *id)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const bool has_one = comm->details->has_grow_id;
    if (has_one)
        *id = comm->details->grow_id;
    comm->details->has_grow_id = false;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return has_one;
}

void ferry_nccl_drop_grow_id(ncclComm_t comm)
{
    ferry_id id;
    if (take_id(comm, &id))
        ferry_id_abort(&id);
}

static int keep_id(ncclComm_t comm, const ferry_id *id)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const bool has_one = comm->details->has_grow_id;
    if (!has_one)
        comm->details->grow_id = *id;
    comm->details->has_grow_id = true;
    pthread_mutex_unlock(&ferry_nccl_lock);
    if (!has_one)
        return FERRY_OK;
    ferry_id_abort(id);
    return ferry_fail_usage("the communicator's previous id has not been used by ncclCommGrow yet");
}

static int make_id(ncclComm_t comm, ncclUniqueId *given)
{
    ferry_options options;
    ferry_id id;
    int status = given ? hold_parent(comm) : ferry_fail_null("uniqueId");
    if (status != FERRY_OK)
        return status;
    status = ferry_nccl_read_options(&options);
    if (status == FERRY_OK)
        status = ferry_id_create_anywhere(&options, &id);
    if (status == FERRY_OK)
        status = keep_id(comm, &id);
    if (status == FERRY_OK && given)
        memcpy(given, &id, sizeof(id));
    ferry_nccl_comm_release(comm);
    return status;
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    return RESULT_OF(make_id(comm, id));
}
NCCL_TWIN(ncclCommGetUniqueId);

/* ---- The parent's ranks ---- */

struct grow {
    struct ferry_nccl_async_job job;
    struct ferry_nccl_settings settings;
    bool inherits; /* the parent's options */
    bool is_of_revoked;
    int size;
    bool has_id;
    ferry_id id;
};

static void set_growing(ncclComm_t child, ferry_comm *parent)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    child->details->growing_parent = parent;
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/* Ferry can only shrink a revoked parent, so the grow starts from a shrink that excludes nobody. */
static int copy_revoked(ncclComm_t parent, ferry_comm **copy)
{
    const int status = ferry_comm_shrink(parent->ferry, NULL, 0, NULL, copy);
    if (status == FERRY_OK && ferry_comm_size(*copy) < parent->size)
        return ferry_fail(FERRY_ERR_PEER_GONE,
                          "a rank of the communicator has gone: shrink it, and grow the result");
    return status;
}

static int run_grow(struct ferry_nccl_async_job *job)
{
    struct grow *grow = (struct grow *)job;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_comm *copy = NULL, *made = NULL;
    if (grow->is_of_revoked)
        ferry_error_keep(&error, copy_revoked(job->comm, &copy));
    ferry_comm *parent = copy ? copy : job->comm->ferry;
    set_growing(job->child, parent);
    if (error.status == FERRY_OK)
        ferry_error_keep(&error, ferry_comm_grow(parent, grow->has_id ? &grow->id : NULL, grow->size,
                                                 grow->inherits ? NULL : &grow->settings.options, &made));
    set_growing(job->child, NULL);
    ferry_comm_destroy(copy);
    /* With no deadline, the new ranks would wait for ever for a grow that failed before it used the id. */
    if (error.status != FERRY_OK && grow->has_id)
        ferry_id_abort(&grow->id);
    return ferry_nccl_complete_start(job->child, ferry_error_raise(&error), made);
}

static int drop_grow(struct ferry_nccl_async_job *job)
{
    if (((struct grow *)job)->has_id)
        keep_id(job->comm, &((struct grow *)job)->id); /* for the next try */
    return ferry_nccl_complete_start(job->child, ferry_fail_usage("another call of the group was refused"),
                                     NULL);
}

/* As in NCCL, the child decides whether the call blocks. */
static int start_grow(ncclComm_t parent, struct grow plan, ncclComm_t *handle)
{
    const bool is_blocking = plan.inherits ? parent->is_blocking : plan.settings.is_blocking;
    struct grow *grow = malloc(sizeof(*grow));
    ncclComm_t child = grow ? ferry_nccl_comm_new(0, parent->gpu, is_blocking) : NULL;
    if (!child) {
        free(grow);
        return ferry_fail_memory("a communicator");
    }
    *grow = plan;
    grow->has_id |= take_id(parent, &grow->id); /* now, so that the program may make the next one */
    grow->settings.options.gpu = parent->gpu;
    grow->job = (struct ferry_nccl_async_job){
        run_grow, parent, child, handle, .is_awaited = is_blocking, .spares_comm = true, .drop = drop_grow};
    pthread_mutex_lock(&ferry_nccl_lock);
    child->parent = parent;
    child->details->is_grown = true;
    child->details->signal_limits =
        plan.inherits ? parent->details->signal_limits : plan.settings.signal_limits;
    pthread_mutex_unlock(&ferry_nccl_lock);
    *handle = child;
    return ferry_nccl_dispatch(&grow->job);
}

static int grow_parent(ncclComm_t parent, int size, const ncclUniqueId *id, int rank, ncclComm_t *handle,
                       const ncclConfig_t *config)
{
    /* NCCL reads this argument on few ranks, so programs may pass anything. A lone rank's does count. */
    struct grow plan = {.inherits = !config, .size = size, .has_id = id && parent->size == 1};
    if (size <= parent->size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "nRanks is %d; allowed: more than the communicator's %d", size,
                          parent->size);
    if (rank != -1)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is %d; allowed: -1, since the caller keeps its rank",
                          rank);
    plan.is_of_revoked = parent->state == FERRY_NCCL_REVOKED;
    if (plan.has_id)
        memcpy(&plan.id, id, sizeof(*id));
    const int status = config ? ferry_nccl_read_settings(config, &plan.settings) : FERRY_OK;
    return status == FERRY_OK ? start_grow(parent, plan, handle) : status;
}

static int grow_or_join(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *handle,
                        const ncclConfig_t *config)
{
    if (!handle)
        return ferry_fail_null("newcomm");
    *handle = NULL;
    if (!comm && rank == 0)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is 0; a new rank's number follows the communicator's");
    if (!comm)
        return id ? ferry_nccl_join_grow(handle, size, id, rank, config) : ferry_fail_null("uniqueId");
    int status = hold_parent(comm);
    if (status != FERRY_OK)
        return status;
    status = grow_parent(comm, size, id, rank, handle, config);
    ferry_nccl_comm_release(comm);
    return status;
}

/* NCCL returns ncclSuccess for a grow that is in progress, and its manual takes all else for an error. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *newcomm,
                          ncclConfig_t *config)
{
    const int status = grow_or_join(comm, nranks, id, rank, newcomm, config);
    return GROUPED_RESULT_OF(status == FERRY_AGAIN ? FERRY_OK : status);
}
NCCL_TWIN(ncclCommGrow);
