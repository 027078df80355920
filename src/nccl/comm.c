/* The process's communicators: their states, who holds them, and the queries. */
#include "nccl/comm.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/fork.h"

#define MAGIC 0x6c63636e79726566U

pthread_mutex_t ferry_nccl_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ncclComm *comms, *ended_comms;
static unsigned forks;

FERRY_IN_FORKED_CHILD(forget_comms)
{
    pthread_mutex_init(&ferry_nccl_lock, NULL);
    comms = NULL;
    forks++;
}

ncclComm_t ferry_nccl_comm_new(uint64_t hash, int gpu, bool is_blocking)
{
    struct ferry_nccl_details *details = calloc(1, sizeof(*details));
    ncclComm_t comm = details ? malloc(sizeof(*comm)) : NULL;
    if (!comm) {
        free(details);
        return NULL;
    }
    details->signal_limits = (struct ferry_nccl_signal_limits){1, 1};
    pthread_mutex_lock(&ferry_nccl_lock);
    *comm = (struct ncclComm){.magic = MAGIC,
                              .forks = forks,
                              .state = FERRY_NCCL_STARTING,
                              .gpu = gpu,
                              .is_blocking = is_blocking,
                              .details = details,
                              .hash = hash,
                              .next = comms};
    comms = comm;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return comm;
}

/* Their channels went with Ferry's communicator. */
static void free_signals(struct ferry_nccl_signal **signals, int size)
{
    for (int peer = 0; signals && peer < size; peer++)
        for (struct ferry_nccl_signal *signal; (signal = signals[peer]); free(signal))
            signals[peer] = signal->next;
    free(signals);
}

void ferry_nccl_comm_retire(ncclComm_t comm)
{
    free_signals(comm->details->signals, comm->size);
    for (struct ferry_nccl_buffer *buffer; (buffer = comm->buffers); free(buffer))
        comm->buffers = buffer->next;
    free(comm->operators);
    free(comm->details);
    comm->operators = NULL;
    comm->details = NULL;
    comm->parent = NULL;
    comm->in_rendezvous = false;
    comm->state = FERRY_NCCL_GONE;
    ncclComm_t *link = &comms;
    while (*link != comm)
        link = &(*link)->next;
    *link = comm->next;
    comm->next = ended_comms;
    ended_comms = comm;
}

bool ferry_nccl_comm_has_local_peer(ncclComm_t comm)
{
    for (ncclComm_t other = comms; other; other = other->next)
        if (other != comm && other->hash == comm->hash &&
            (other->state & ~(unsigned)FERRY_NCCL_FINALIZED) != 0)
            return true;
    return false;
}

struct ferry_nccl_buffer **ferry_nccl_comm_find_buffer(ncclComm_t comm, ncclWindow_t handle)
{
    struct ferry_nccl_buffer **link = &comm->buffers;
    while (*link && (*link)->handle != handle)
        link = &(*link)->next;
    return link;
}

ncclComm_t ferry_nccl_comm_of_buffer(ncclWindow_t handle)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    ncclComm_t comm = comms;
    while (comm && !*ferry_nccl_comm_find_buffer(comm, handle))
        comm = comm->next;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return comm;
}

int ferry_nccl_check_rank(ncclComm_t comm, const char *name, int rank)
{
    if ((unsigned)rank >= (unsigned)comm->size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is %d; allowed: 0 to %d", name, rank, comm->size - 1);
    return FERRY_OK;
}

static int raise_failure(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const int status = comm->details ? ferry_error_raise(&comm->details->failure) : FERRY_OK;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

static int refuse(ncclComm_t comm, unsigned state)
{
    const int failure = state == FERRY_NCCL_STARTING ? raise_failure(comm) : FERRY_OK;
    if (failure != FERRY_OK)
        return ferry_fail(failure, "the communicator failed to start: %s", ferry_last_error());
    if (state == FERRY_NCCL_STARTING)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the communicator has not started yet: end the group, or wait "
                                              "until ncclCommGetAsyncError gives ncclSuccess");
    if (state == FERRY_NCCL_READY)
        return ferry_nccl_fail_suspended();
    if (state == FERRY_NCCL_REVOKED)
        return ferry_fail_usage("the communicator was revoked");
    return ferry_fail(FERRY_ERR_ARGUMENT, "the communicator was %s",
                      state == FERRY_NCCL_FINALIZED ? "finalized" : "destroyed or aborted");
}

int ferry_nccl_comm_hold(ncclComm_t comm, unsigned states)
{
    if (!comm)
        return ferry_fail_null("comm");
    if (comm->magic != MAGIC)
        return ferry_fail(FERRY_ERR_ARGUMENT, "comm is not a communicator of this library");
    if (comm->forks != forks)
        return ferry_fail(FERRY_ERR_ARGUMENT, "a forked child cannot use its parent's communicator");
    /* Sequentially consistent: this sees the new state, or ferry_nccl_comm_await_callers() sees this. */
    comm->callers++;
    const unsigned state = comm->state;
    if (state & states && !(states == FERRY_NCCL_READY && comm->is_suspended))
        return FERRY_OK;
    comm->callers--;
    return refuse(comm, state);
}

void ferry_nccl_comm_release(ncclComm_t comm)
{
    comm->callers--;
}

void ferry_nccl_comm_await_callers(ncclComm_t comm)
{
    while (comm->callers > 0)
        ferry_sleep(200 * FERRY_US);
}

void ferry_nccl_comm_interrupt(ncclComm_t comm)
{
    comm->is_aborted = true;
    if (comm->ferry)
        ferry_comm_abort(comm->ferry);
}

static void revoke_locked(ncclComm_t comm)
{
    if (comm->state == FERRY_NCCL_READY)
        comm->state = FERRY_NCCL_REVOKED;
    ferry_nccl_comm_interrupt(comm);
}

void ferry_nccl_comm_revoke(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    revoke_locked(comm);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/*
 * The abort is repeated, since the job's thread may not have reached the rendezvous yet. Only the parent's
 * abort ends a wait for the parent's ranks, so that first gets a second to end by itself. A grow gets two,
 * since its ranks notice a cancellation only at their next periodic check.
 */
void ferry_nccl_comm_cancel(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const bool is_grown = comm->parent && comm->details->is_grown;
    const uint64_t grace = ferry_deadline((1 + is_grown) * FERRY_SECOND);
    const uint64_t deadline = grace + FERRY_SECOND;
    ferry_nccl_comm_interrupt(comm);
    while ((comm->in_rendezvous || comm->parent) && !ferry_expired(deadline)) {
        const ferry_id id = comm->details->id;
        const bool is_by_id = comm->in_rendezvous;
        if (comm->parent && comm->details->growing_parent)
            ferry_comm_cancel_grow(comm->details->growing_parent);
        if (comm->parent && ferry_expired(grace))
            revoke_locked(comm->parent);
        pthread_mutex_unlock(&ferry_nccl_lock);
        if (is_by_id)
            ferry_id_abort(&id);
        ferry_sleep(FERRY_MS);
        pthread_mutex_lock(&ferry_nccl_lock);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/* ---- Queries ---- */

static int async_status(ncclComm_t comm)
{
    /* Read first, since a job sets the state and the failure before it ends. */
    const bool is_busy = comm->jobs > 0;
    const unsigned state = comm->state;
    if (comm->has_failed)
        return raise_failure(comm);
    if (state == FERRY_NCCL_STARTING)
        return FERRY_AGAIN;
    /* An exit is no error until a call needs that rank, or a watchdog would end those that outlast it. */
    const int status = state != FERRY_NCCL_READY ? FERRY_OK
                       : comm->needed_lost_rank  ? ferry_coll_check(comm->coll)
                                                 : ferry_coll_status(comm->coll);
    /* A shrink may be leaving out a rank that has gone, and its caller waits here for the end of that. */
    return is_busy && !comm->is_blocking ? FERRY_AGAIN : status;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error)
{
    const int status =
        error ? ferry_nccl_comm_hold(comm, FERRY_NCCL_ANY_STATE) : ferry_fail_null("asyncError");
    if (status != FERRY_OK)
        return RESULT_OF(status);
    *error = RESULT_OF(async_status(comm));
    ferry_nccl_comm_release(comm);
    return ncclSuccess;
}
NCCL_TWIN(ncclCommGetAsyncError);

static int read_field(ncclComm_t comm, size_t offset, int *value)
{
    const int status =
        value ? ferry_nccl_comm_hold(comm, FERRY_NCCL_STARTED) : ferry_fail_null("the place for the answer");
    if (status != FERRY_OK)
        return status;
    const int field = *(const int *)((const char *)comm + offset);
    *value = field >= 0 ? field : -1;
    ferry_nccl_comm_release(comm);
    return FERRY_OK;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    return RESULT_OF(read_field(comm, offsetof(struct ncclComm, size), count));
}
NCCL_TWIN(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    return RESULT_OF(read_field(comm, offsetof(struct ncclComm, rank), rank));
}
NCCL_TWIN(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    return RESULT_OF(read_field(comm, offsetof(struct ncclComm, gpu), device));
}
NCCL_TWIN(ncclCommCuDevice);
