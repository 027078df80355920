/* NCCL's variables, files and ncclConfig_t, as Ferry's options. A FERRY_ variable wins over both. */
#ifndef FERRY_NCCL_SETTINGS_H
#define FERRY_NCCL_SETTINGS_H

#include <ferry/ferry.h>

#include "nccl/comm.h"

struct ferry_nccl_settings {
    ferry_options options; /* the GPU is never FERRY_AUTO */
    bool is_blocking;
    struct ferry_nccl_signal_limits signal_limits;
};

/* For making an id. It does not start CUDA, so the caller can still fork its ranks. */
int ferry_nccl_read_options(ferry_options *options);

/* For the calling thread's GPU. `config` may be NULL. */
int ferry_nccl_read_settings(const ncclConfig_t *config, struct ferry_nccl_settings *settings);

/* Whether graphs' replays are ordered with a communicator's other calls. */
bool ferry_nccl_mixes_graphs(void);

/* ---- log.c ---- */

/* Does nothing a second time. */
void ferry_nccl_start_log(void);

/* FERRY_LOG's, if that is set. */
enum ferry_log_level ferry_nccl_log_level(void);

#endif
