#include "nccl/coll_config.h"

#include <string.h>

#include "device/user_stream.h"

enum { ALL_CTA_POLICIES = 3 };

/* The selection names NCCL's own algorithms, so Ferry can never meet it. */
static int check(const ncclCollConfig_t *config)
{
    if (config->forceAlgSelection != 0 && config->forceAlgSelection != 1)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the config's forceAlgSelection is %d; allowed: 0, 1",
                          config->forceAlgSelection);
    if (config->CTAPolicy != NCCL_UNSET && (unsigned)config->CTAPolicy > ALL_CTA_POLICIES)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the config's CTAPolicy is %d; allowed: 0 to %d",
                          config->CTAPolicy, ALL_CTA_POLICIES);
    if (config->algSelection && config->algSelection[0] && config->forceAlgSelection)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the config's algSelection is \"%s\", but Ferry has none of NCCL's algorithms; "
                          "with forceAlgSelection=0 it takes its own",
                          config->algSelection);
    return FERRY_OK;
}

int ferry_nccl_configure(const ncclCollConfig_t *given, struct ferry_nccl_operation *operation)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    if (given->size < offsetof(ncclCollConfig_t, ext) || given->magic != NCCL_CONFIG_MAGIC)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the config is not from NCCL_COLLCONFIG_INITIALIZER");
    memcpy(&config, given, MIN(given->size, sizeof(config)));
    operation->collective.blocks = MAX(config.maxCTAs, 0);
    operation->launch_event = operation->comm->gpu >= 0 ? config.launchCompletionEvent : NULL;
    return check(&config);
}

/* Before the kernel, as NCCL does on older drivers. Work behind the event may have to run beside the kernel.
 */
int ferry_nccl_record_launches(const struct ferry_nccl_operation *operations, size_t count)
{
    int status = FERRY_OK;
    for (const struct ferry_nccl_operation *at = operations; at < operations + count && status == FERRY_OK;
         at++) {
        cudaEvent_t event = at->launch_event;
        status = event ? ferry_stream_record(at->comm->context, at->stream, &event) : FERRY_OK;
    }
    return status;
}
