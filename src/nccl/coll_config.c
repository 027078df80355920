#include "nccl/coll_config.h"

#include <string.h>

int ferry_nccl_configure(const ncclCollConfig_t *given, struct ferry_nccl_operation *operation)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    if (given->size < offsetof(ncclCollConfig_t, ext) || given->magic != NCCL_CONFIG_MAGIC)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the config is not from NCCL_COLLCONFIG_INITIALIZER");
    memcpy(&config, given, MIN(given->size, sizeof(config)));
    if (config.launchCompletionEvent || (config.algSelection && config.algSelection[0]))
        return ferry_fail_usage("Ferry does not support launchCompletionEvent or algSelection");
    operation->collective.blocks = config.maxCTAs > 0 ? config.maxCTAs : 0;
    return FERRY_OK;
}
