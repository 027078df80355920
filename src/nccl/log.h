/* Ferry's log, as NCCL_DEBUG and NCCL_DEBUG_FILE ask for it. */
#ifndef FERRY_NCCL_LOG_H
#define FERRY_NCCL_LOG_H

#include <ferry/ferry.h>

/* Does nothing a second time. */
void ferry_nccl_start_log(void);

/* FERRY_LOG's, if that is set. */
enum ferry_log_level ferry_nccl_log_level(void);

#endif
