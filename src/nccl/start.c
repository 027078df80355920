/* Making a communicator: from an id, or from another communicator. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/secret.h"
#include "device/gpu.h"
#include "nccl/group.h"
#include "nccl/settings.h"
#include "nccl/start.h"

static_assert(sizeof(ncclUniqueId) == sizeof(ferry_id), "an id is Ferry's own");

struct start {
    struct ferry_nccl_async_job job;
    struct ferry_nccl_settings settings;
    bool inherits; /* the parent's options */
    int context;   /* the caller's CUDA context, if it is on the rank's GPU; or FERRY_NONE */
    int rank, size;
    int colour, key;
    size_t excluded_count;
    int excluded[];
};

static uint64_t hash_of(uint64_t parents, const void *data, size_t bytes)
{
    return ferry_token_mac((struct ferry_token){{parents, 0}}, data, bytes).word[0];
}

static int make_coll(ncclComm_t comm, ferry_comm *made, ferry_coll **coll)
{
    const ferry_coll_options options = {.orders_streams = true,
                                        .flags = FERRY_COLL_HOLDS_STREAMS | FERRY_COLL_SURVIVES_EXITS |
                                                 (ferry_nccl_mixes_graphs() ? FERRY_COLL_ORDERS_REPLAYS : 0)};
    struct ferry_error error = {FERRY_OK, ""};
    const int status = ferry_coll_create(made, &options, coll);
    if (status != FERRY_OK)
        return status;
    ferry_error_keep(&error, ferry_nccl_monitor_start(comm, made, *coll));
    if (error.status != FERRY_OK) {
        ferry_comm_abort(made);
        ferry_coll_destroy(*coll);
        *coll = NULL;
    }
    return ferry_error_raise(&error);
}

/* Of a grow's ranks, only the new ones are sure to know the id, and so the hash. The last rank is new. */
static int share_hash(ncclComm_t comm, ferry_comm *made)
{
    const int size = ferry_comm_size(made);
    uint64_t *all = calloc((size_t)size, sizeof(*all));
    const int status = ferry_allgather(made, &comm->hash, all, sizeof(*all));
    if (!all)
        return ferry_fail_memory("a communicator");
    pthread_mutex_lock(&ferry_nccl_lock);
    comm->hash = status == FERRY_OK ? all[size - 1] : comm->hash;
    pthread_mutex_unlock(&ferry_nccl_lock);
    free(all);
    return status;
}

int ferry_nccl_complete_start(ncclComm_t comm, int status, ferry_comm *made)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_coll *coll = NULL;
    ferry_coll_info info;
    ferry_error_keep(&error, status);
    pthread_mutex_lock(&ferry_nccl_lock);
    comm->in_rendezvous = false;
    comm->parent = NULL;
    comm->ferry = made;
    if (comm->is_aborted)
        ferry_nccl_comm_interrupt(comm);
    pthread_mutex_unlock(&ferry_nccl_lock);
    if (status == FERRY_OK && comm->details->is_grown)
        ferry_error_keep(&error, share_hash(comm, made));
    /* Making the communicator has left its context current on the job's thread. */
    if (error.status == FERRY_OK && comm->gpu >= 0)
        ferry_error_keep(&error, ferry_gpu_find_context(comm->gpu, &comm->context));
    if (error.status == FERRY_OK)
        ferry_error_keep(&error, make_coll(comm, made, &coll));
    if (coll && ferry_coll_query(coll, &info) == FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "NCCL communicator %p is rank %d of %d on %s; islands: %d%s%s",
                  (void *)comm, ferry_comm_rank(made), ferry_comm_size(made),
                  comm->gpu >= 0 ? "a GPU" : "the CPU", info.islands, info.islands > 1 ? ", joined by " : "",
                  info.transport);

    pthread_mutex_lock(&ferry_nccl_lock);
    if (error.status == FERRY_ERR_ABORTED && !comm->is_aborted)
        error = (struct ferry_error){FERRY_ERR_REMOTE, "another rank aborted the start"};
    comm->coll = coll;
    comm->ferry = coll ? made : NULL;
    if (coll) {
        comm->rank = ferry_comm_rank(made);
        comm->size = ferry_comm_size(made);
        comm->state = comm->state == FERRY_NCCL_STARTING ? FERRY_NCCL_READY : comm->state;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    if (made && !coll) {
        ferry_comm_abort(made);
        ferry_comm_destroy(made);
    }
    return ferry_error_raise(&error);
}

/* ---- From an id ---- */

static int create_from_id(struct ferry_nccl_async_job *job)
{
    const struct start *start = (const struct start *)job;
    ferry_comm *made = NULL;
    /* If that context has ended since the call, the start takes the primary one. */
    if (start->context != FERRY_NONE)
        ferry_gpu_adopt_thread(start->context);
    const int status = ferry_comm_create_id(&job->comm->details->id, start->rank, start->size,
                                            &start->settings.options, &made);
    return ferry_nccl_complete_start(job->comm, status, made);
}

/* A communicator works in the context of the thread that makes it, so the job adopts the caller's. */
static int find_callers_context(int gpu, int *context)
{
    *context = FERRY_NONE;
    return gpu >= 0 && gpu == ferry_gpu_current() ? ferry_gpu_find_context(gpu, context) : FERRY_OK;
}

/* `gpu` is FERRY_AUTO for the calling thread's. */
static int join(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank, const ncclConfig_t *config,
                int gpu, bool is_grown)
{
    struct ferry_nccl_settings settings;
    if (!handle)
        return ferry_fail_null("comm");
    *handle = NULL;
    if (size < 1 || rank < 0 || rank >= size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "rank is %d and nranks %d; allowed: 0 to nranks - 1", rank,
                          size);
    int status = ferry_nccl_read_settings(config, &settings);
    if (status != FERRY_OK)
        return status;
    if (gpu != FERRY_AUTO && settings.options.gpu != FERRY_NONE)
        settings.options.gpu = gpu;
    int context = FERRY_NONE;
    status = find_callers_context((int)settings.options.gpu, &context);
    if (status != FERRY_OK)
        return status;
    struct start *start = malloc(sizeof(*start));
    ncclComm_t comm = start ? ferry_nccl_comm_new(hash_of(0, id, sizeof(*id)), (int)settings.options.gpu,
                                                  settings.is_blocking)
                            : NULL;
    if (!comm) {
        free(start);
        return ferry_fail_memory("a communicator");
    }
    memcpy(&comm->details->id, id, sizeof(*id));
    comm->details->signal_limits = settings.signal_limits;
    comm->details->is_grown = is_grown;
    comm->in_rendezvous = true;
    *start = (struct start){{create_from_id, comm, comm, handle, .is_awaited = settings.is_blocking},
                            settings,
                            .context = context,
                            .rank = rank,
                            .size = size};
    *handle = comm;
    return ferry_nccl_dispatch(&start->job);
}

static int init_rank(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank,
                     const ncclConfig_t *config, int gpu)
{
    return join(handle, size, id, rank, config, gpu, false);
}

int ferry_nccl_join_grow(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *config)
{
    return join(handle, size, id, rank, config, FERRY_AUTO, true);
}

static int make_id(ncclUniqueId *id)
{
    ferry_options options;
    const int status = id ? ferry_nccl_read_options(&options) : ferry_fail_null("uniqueId");
    return status == FERRY_OK ? ferry_id_create_anywhere(&options, (ferry_id *)id) : status;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    return RESULT_OF(make_id(id));
}
NCCL_TWIN(ncclGetUniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return GROUPED_RESULT_OF(init_rank(comm, nranks, &id, rank, NULL, FERRY_AUTO));
}
NCCL_TWIN(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return GROUPED_RESULT_OF(init_rank(comm, nranks, &id, rank, config, FERRY_AUTO));
}
NCCL_TWIN(ncclCommInitRankConfig);

/* Ferry's rendezvous spreads its load by itself, so the first id is enough. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int id_count, ncclUniqueId *ids,
                                      ncclConfig_t *config)
{
    if (!ids)
        return GROUPED_RESULT_OF(ferry_fail_null("commIds"));
    if (id_count < 1 || id_count > nranks)
        return GROUPED_RESULT_OF(
            ferry_fail(FERRY_ERR_ARGUMENT, "nId is %d; allowed: 1 to %d", id_count, nranks));
    for (int i = 1; i < id_count; i++)
        if (memcmp(&ids[i], ids, sizeof(*ids)) != 0)
            ferry_id_abort((const ferry_id *)&ids[i]);
    return GROUPED_RESULT_OF(init_rank(comm, nranks, ids, rank, config, FERRY_AUTO));
}
NCCL_TWIN(ncclCommInitRankScalable);

static int check_devices(int ndev, const int *devlist)
{
    struct ferry_nccl_settings settings;
    int count = 0;
    if (ndev < 1)
        return ferry_fail(FERRY_ERR_ARGUMENT, "ndev is %d; allowed: 1 or more", ndev);
    const int status = ferry_nccl_read_settings(NULL, &settings);
    if (status != FERRY_OK || settings.options.gpu == FERRY_NONE)
        return status;
    ferry_gpu_count(&count);
    for (int rank = 0; rank < ndev; rank++) {
        const int gpu = devlist ? devlist[rank] : rank;
        if (gpu < 0 || gpu >= count)
            return ferry_fail(FERRY_ERR_ARGUMENT, "the device of rank %d is %d; allowed: 0 to %d", rank, gpu,
                              count - 1);
    }
    return FERRY_OK;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ndev, const int *devlist)
{
    ncclUniqueId id;
    int status = comms ? check_devices(ndev, devlist) : ferry_fail_null("comms");
    if (status == FERRY_OK)
        status = make_id(&id);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    ferry_nccl_group_start();
    for (int rank = 0; rank < ndev; rank++)
        ferry_nccl_group_record(
            init_rank(&comms[rank], ndev, &id, rank, NULL, devlist ? devlist[rank] : rank));
    return RESULT_OF(ferry_nccl_group_end());
}
NCCL_TWIN(ncclCommInitAll);

/* ---- From a parent ---- */

static const ferry_options *options_of(const struct start *start)
{
    return start->inherits ? NULL : &start->settings.options;
}

/* A shrink works after an abort, so one that was cancelled before it ran would still wait for others. */
static int check_not_cancelled(const struct ferry_nccl_async_job *job)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const bool is_cancelled = job->child && job->child->is_aborted && job->comm->is_aborted;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return is_cancelled ? ferry_fail_aborted() : FERRY_OK;
}

/* Ferry can only shrink a revoked parent, so the split is made of a shrink that excludes nobody. */
static int split(struct ferry_nccl_async_job *job)
{
    const struct start *start = (const struct start *)job;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_comm *parent = job->comm->ferry;
    ferry_comm *shrunk = NULL;
    ferry_comm *made = NULL;
    ferry_error_keep(&error, check_not_cancelled(job));
    if (error.status == FERRY_OK && job->comm->state == FERRY_NCCL_REVOKED)
        ferry_error_keep(&error, ferry_comm_shrink(parent, NULL, 0, NULL, &shrunk));
    if (error.status == FERRY_OK)
        ferry_error_keep(&error, ferry_comm_split(shrunk ? shrunk : parent, start->colour, start->key,
                                                  options_of(start), &made));
    if (job->child)
        ferry_error_keep(&error, ferry_nccl_complete_start(job->child, ferry_error_raise(&error), made));
    ferry_comm_destroy(shrunk);
    return ferry_error_raise(&error);
}

static int shrink(struct ferry_nccl_async_job *job)
{
    const struct start *start = (const struct start *)job;
    ferry_comm *made = NULL;
    int status = check_not_cancelled(job);
    if (status == FERRY_OK)
        status = ferry_comm_shrink(job->comm->ferry, start->excluded, start->excluded_count,
                                   options_of(start), &made);
    return ferry_nccl_complete_start(job->child, status, made);
}

/* Counts the splits or shrinks so far. A child's ranks all have the same count, and so the same hash. */
static _Atomic uint64_t *child_count_of(ncclComm_t parent, const struct ferry_nccl_async_job *job)
{
    return job->run == shrink ? &parent->shrinks : &parent->splits;
}

static int drop_child(struct ferry_nccl_async_job *job)
{
    --*child_count_of(job->comm, job);
    const int status = ferry_fail_usage("another call of the group was refused");
    return job->child ? ferry_nccl_complete_start(job->child, status, NULL) : status;
}

/* `plan` has the job's function and arguments. As in NCCL, the parent decides whether the call blocks. */
static int start_child(ncclComm_t parent, struct start plan, const int *excluded, ncclComm_t *handle,
                       const ncclConfig_t *config)
{
    _Atomic uint64_t *count = child_count_of(parent, &plan.job);
    const uint64_t origin[] = {*count, plan.job.run == shrink, (uint64_t)plan.colour};
    const int status = config ? ferry_nccl_read_settings(config, &plan.settings) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    plan.inherits = !config;
    plan.settings.options.gpu = parent->gpu;
    plan.job.comm = parent;
    plan.job.drop = drop_child;
    plan.job.handle = handle;
    plan.job.is_awaited = parent->is_blocking;
    struct start *start = malloc(sizeof(*start) + plan.excluded_count * sizeof(int));
    if (start && plan.colour != FERRY_NONE)
        plan.job.child = ferry_nccl_comm_new(hash_of(parent->hash, origin, sizeof(origin)), parent->gpu,
                                             config ? plan.settings.is_blocking : parent->is_blocking);
    if (!start || (plan.colour != FERRY_NONE && !plan.job.child)) {
        free(start);
        return ferry_fail_memory("a communicator");
    }
    *start = plan;
    if (excluded)
        memcpy(start->excluded, excluded, plan.excluded_count * sizeof(int));
    ++*count;
    pthread_mutex_lock(&ferry_nccl_lock);
    if (plan.job.child) {
        plan.job.child->parent = parent;
        plan.job.child->details->signal_limits =
            config ? plan.settings.signal_limits : parent->details->signal_limits;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    *handle = plan.job.child;
    return ferry_nccl_dispatch(&start->job);
}

static int hold_parent(ncclComm_t comm, ncclComm_t *newcomm)
{
    if (!newcomm)
        return ferry_fail_null("newcomm");
    *newcomm = NULL;
    return ferry_nccl_comm_hold(comm, FERRY_NCCL_READY | FERRY_NCCL_REVOKED);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config)
{
    const struct start plan = {
        .job.run = split, .colour = color == NCCL_SPLIT_NOCOLOR ? FERRY_NONE : color, .key = key};
    int status = hold_parent(comm, newcomm);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    status =
        comm->is_suspended ? ferry_nccl_fail_suspended()
        : color >= NCCL_SPLIT_NOCOLOR
            ? start_child(comm, plan, NULL, newcomm, config)
            : ferry_fail(FERRY_ERR_ARGUMENT, "color is %d; allowed: 0 or more, NCCL_SPLIT_NOCOLOR", color);
    ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommSplit);

static int check_shrink(ncclComm_t comm, const int *excluded, int count, int flags)
{
    if (flags != 0 && flags != NCCL_SHRINK_ABORT)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "shrinkFlags is %d; allowed: NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT", flags);
    if (count < 1)
        return ferry_fail(FERRY_ERR_ARGUMENT, "excludeRanksCount is %d; allowed: 1 or more", count);
    if (!excluded)
        return ferry_fail_null("excludeRanksList");
    for (int i = 0; i < count; i++)
        if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank)
            return ferry_fail(FERRY_ERR_ARGUMENT,
                              "excludeRanksList names rank %d; allowed: 0 to %d, but not the caller",
                              excluded[i], comm->size - 1);
    return FERRY_OK;
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *newcomm,
                            ncclConfig_t *config, int flags)
{
    int status = hold_parent(comm, newcomm);
    if (status != FERRY_OK)
        return GROUPED_RESULT_OF(status);
    status = check_shrink(comm, excluded, count, flags);
    if (status == FERRY_OK && flags == NCCL_SHRINK_ABORT)
        ferry_nccl_comm_revoke(comm);
    if (status == FERRY_OK)
        status = start_child(comm, (struct start){.job.run = shrink, .excluded_count = (size_t)count},
                             excluded, newcomm, config);
    ferry_nccl_comm_release(comm);
    return GROUPED_RESULT_OF(status);
}
NCCL_TWIN(ncclCommShrink);
