/*
 * Suspending a communicator, so that other work can have its GPU memory for a while. docs/suspend.md has an
 * example, and lists what is given back.
 */
#ifndef FERRY_SUSPEND_H
#define FERRY_SUSPEND_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Collective. Gives back the GPU memory of the communicator and of its colls, its mappings of the peers' VMM
 * memory, and its multicast objects. Their addresses stay reserved. Your own buffers are not touched.
 *
 * The call first waits for all work in this rank's CUDA context, with no deadline, and for what was posted to
 * arrive. No other thread may be in a call on the communicator, except ferry_comm_abort(). Until the resume,
 * launch no kernel or graph that uses the communicator. After a failure it is not suspended, on any rank.
 * Errors: the communicator errors; the agreement errors; FERRY_ERR_ARGUMENT if it is suspended already, has
 * an added peer, or has a team that is retired or half destroyed; FERRY_ERR_MEMORY if the host has no room
 * for a copy of Ferry's own state; FERRY_ERR_CUDA.
 */
int ferry_comm_suspend(ferry_comm *comm);

/*
 * Collective. Takes back all that ferry_comm_suspend() gave up, at the same addresses. Ports, views and
 * captured graphs are then good again. After a failure the communicator is still suspended on all ranks, and
 * you may repeat the call.
 * Errors: the communicator errors; the agreement errors; FERRY_ERR_ARGUMENT if it is not suspended, or has a
 * team that is retired or half destroyed; FERRY_ERR_MEMORY or FERRY_ERR_CUDA if the driver fails.
 */
int ferry_comm_resume(ferry_comm *comm);

/*
 * Returns FERRY_OK unless the communicator is suspended. It takes no lock.
 * Errors: FERRY_ERR_ARGUMENT if it is suspended, or `comm` is NULL.
 */
int ferry_comm_check_resumed(const ferry_comm *comm);

/* The GPU memory of a communicator and its colls on this rank. It does not count your buffers or port tables.
 */
typedef struct ferry_comm_memory {
    uint64_t suspendable_bytes; /* that a suspend would give back, or has given back */
    uint64_t persistent_bytes;  /* that stay */
    int is_suspended;
} ferry_comm_memory;

/*
 * Describes that memory. The call is not collective.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, or the caller is a forked child.
 */
int ferry_comm_memory_query_sized(ferry_comm *comm, ferry_comm_memory *memory, size_t size);
#define ferry_comm_memory_query(comm, memory) \
    ferry_comm_memory_query_sized(comm, memory, sizeof(ferry_comm_memory))

#ifdef __cplusplus
}
#endif

#endif
