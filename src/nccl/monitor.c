/*
 * A failed call holds its stream until Ferry's communicator is aborted, and the program may make no further
 * call. So the thread pool checks each communicator periodically. It logs a failure, and aborts a failed
 * communicator once the program is ending or suspending it, or is exiting. The abort also tells the ranks
 * that wait for it.
 */
#include "nccl/comm.h"

#include <stdlib.h>

#include "base/fork.h"
#include "base/thread_pool.h"

struct ferry_nccl_monitor {
    ncclComm_t comm;
    ferry_comm *ferry;
    ferry_coll *coll;
    struct ferry_pool_task task;
    atomic_bool has_logged;
    struct ferry_nccl_monitor *next; /* under the lock */
};

static struct ferry_nccl_monitor *monitors; /* under the lock */
static atomic_bool is_exiting;

FERRY_IN_FORKED_CHILD(forget_monitors)
{
    monitors = NULL;
    is_exiting = false;
}

static void check(void *context, bool is_readable)
{
    (void)is_readable;
    struct ferry_nccl_monitor *monitor = context;
    ncclComm_t comm = monitor->comm;
    if (ferry_comm_status(monitor->ferry) != FERRY_OK || ferry_coll_status(monitor->coll) == FERRY_OK)
        return;
    /* On the CPU, the call has returned the failure and logged it. */
    if (comm->gpu >= 0 && !atomic_exchange(&monitor->has_logged, true))
        ferry_log(FERRY_LOG_ERROR,
                  "an NCCL call of rank %d has failed, and may hold its stream until an abort: %s",
                  ferry_comm_rank(monitor->ferry), ferry_last_error());
    if (is_exiting || comm->is_suspended || !(comm->state & (FERRY_NCCL_STARTING | FERRY_NCCL_READY)))
        ferry_comm_abort(monitor->ferry);
}

int ferry_nccl_monitor_start(ncclComm_t comm, ferry_comm *ferry, ferry_coll *coll)
{
    struct ferry_nccl_monitor *monitor = malloc(sizeof(*monitor));
    if (!monitor)
        return ferry_fail_memory("a communicator");
    *monitor = (struct ferry_nccl_monitor){
        .comm = comm, .ferry = ferry, .coll = coll, .task = {.run = check, .context = monitor, .fd = -1}};
    pthread_mutex_lock(&ferry_nccl_lock);
    monitor->next = monitors;
    monitors = monitor;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return ferry_pool_add(&monitor->task);
}

void ferry_nccl_monitor_stop(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    struct ferry_nccl_monitor **link = &monitors;
    while (*link && (*link)->comm != comm)
        link = &(*link)->next;
    struct ferry_nccl_monitor *monitor = *link;
    if (monitor)
        *link = monitor->next;
    pthread_mutex_unlock(&ferry_nccl_lock);
    if (monitor)
        ferry_pool_remove(&monitor->task);
    free(monitor);
}

void ferry_nccl_monitors_exit(void)
{
    is_exiting = true;
    pthread_mutex_lock(&ferry_nccl_lock);
    for (struct ferry_nccl_monitor *monitor = monitors; monitor; monitor = monitor->next)
        check(monitor, false);
    pthread_mutex_unlock(&ferry_nccl_lock);
}
