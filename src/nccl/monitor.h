/*
 * A failed call holds its stream until Ferry's communicator is aborted, and the program may make no further
 * call. So the thread pool checks each communicator periodically. It logs a failure, and aborts a failed
 * communicator once the program is ending it, or is exiting. The abort also tells the ranks that wait for it.
 */
#ifndef FERRY_NCCL_MONITOR_H
#define FERRY_NCCL_MONITOR_H

#include "nccl/comm.h"

/* Cannot fail for lack of a thread, since `ferry` keeps the pool running. */
int ferry_nccl_monitor_start(ncclComm_t comm, ferry_comm *ferry, ferry_coll *coll);

/* Once the calls have ended, and before the coll goes. There need not be one. */
void ferry_nccl_monitor_stop(ncclComm_t comm);

/* From now on no call holds its stream. */
void ferry_nccl_monitors_exit(void);

#endif
