#include "nccl/result.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/fork.h"
#include "nccl/settings.h"

enum { MESSAGE_BYTES = FERRY_REASON_BYTES + 64 };

/* NCCL's last error is process-wide, and programs read it on other threads than the one that failed. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last_message[MESSAGE_BYTES];

FERRY_IN_FORKED_CHILD(renew_lock)
{
    pthread_mutex_init(&lock, NULL);
}

static ncclResult_t result_for(int status)
{
    switch (status) {
    case FERRY_ERR_ARGUMENT:
    case FERRY_ERR_LIMIT:
        return ncclInvalidArgument;
    case FERRY_ERR_UNSUPPORTED:
    case FERRY_ERR_MISMATCH:
    case FERRY_ERR_DENIED:
    case FERRY_ERR_ABORTED:
        return ncclInvalidUsage;
    case FERRY_ERR_PEER_GONE:
    case FERRY_ERR_REMOTE:
    case FERRY_ERR_CLOSED:
    case FERRY_ERR_TIMEOUT:
        return ncclRemoteError;
    case FERRY_ERR_CUDA:
    case FERRY_ERR_STUCK:
        return ncclUnhandledCudaError;
    case FERRY_ERR_MEMORY:
    case FERRY_ERR_SYSTEM:
        return ncclSystemError;
    default:
        return ncclInternalError;
    }
}

ncclResult_t ferry_nccl_result(const char *call, int status)
{
    char message[MESSAGE_BYTES];
    if (status == FERRY_OK || status == FERRY_AGAIN)
        return status == FERRY_OK ? ncclSuccess : ncclInProgress;
    snprintf(message, sizeof(message), "%s: %s", call, ferry_last_error());
    pthread_mutex_lock(&lock);
    /* A watchdog asks for the same asynchronous error again and again. */
    const bool is_new = strcmp(message, last_message) != 0;
    memcpy(last_message, message, sizeof(message));
    pthread_mutex_unlock(&lock);
    ferry_nccl_start_log();
    if (is_new)
        ferry_log(FERRY_LOG_WARN, "%s", message);
    return result_for(status);
}

const char *ncclGetLastError(ncclComm_t comm)
{
    static _Thread_local char copy[MESSAGE_BYTES];
    (void)comm;
    pthread_mutex_lock(&lock);
    memcpy(copy, last_message, sizeof(copy));
    pthread_mutex_unlock(&lock);
    return copy;
}
NCCL_TWIN(ncclGetLastError);

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "a CUDA call failed (ncclGetLastError has the cause)",
        [ncclSystemError] = "a system call failed (ncclGetLastError has the cause)",
        [ncclInternalError] = "internal error in Ferry (ncclGetLastError has the cause)",
        [ncclInvalidArgument] = "invalid argument (ncclGetLastError has the cause)",
        [ncclInvalidUsage] = "invalid usage (ncclGetLastError has the cause)",
        [ncclRemoteError] = "another rank failed, or cannot be reached (ncclGetLastError has the cause)",
        [ncclInProgress] = "operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}
NCCL_TWIN(ncclGetErrorString);

ncclResult_t ncclGetVersion(int *version)
{
    if (!version)
        return RESULT_OF(ferry_fail_null("version"));
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}
NCCL_TWIN(ncclGetVersion);
