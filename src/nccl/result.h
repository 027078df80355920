/* Within this folder a failure is a ferry_status. It becomes NCCL's result at the exported call. */
#ifndef FERRY_NCCL_RESULT_H
#define FERRY_NCCL_RESULT_H

#include "base/status.h"
#include "nccl/abi.h"

/* FERRY_AGAIN is ncclInProgress. A failure's reason goes to ncclGetLastError(), and if new to the log. */
ncclResult_t ferry_nccl_result(const char *call, int status);

#define RESULT_OF(status) ferry_nccl_result(__func__, status)

/* The status that stands for ncclInvalidUsage. */
#define ferry_fail_usage(...) ferry_fail(FERRY_ERR_UNSUPPORTED, __VA_ARGS__)

#endif
