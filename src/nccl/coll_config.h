/* The ncclCollConfig_t of one collective. */
#ifndef FERRY_NCCL_COLL_CONFIG_H
#define FERRY_NCCL_COLL_CONFIG_H

#include "nccl/launch.h"

/* Applies the config to a collective whose other fields are filled in. */
int ferry_nccl_configure(const ncclCollConfig_t *given, struct ferry_nccl_operation *operation);

/* Records the launch events that the operations' configs gave. */
int ferry_nccl_record_launches(const struct ferry_nccl_operation *operations, size_t count);

#endif
