#include "device/nvtx.h"

#include "base/status.h"

#ifdef FERRY_HAS_NVTX

#include <pthread.h>

#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t domain;

static void create_domain(void)
{
    domain = nvtxDomainCreateA("Ferry");
}

int ferry_nvtx_start(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_domain);
    return FERRY_OK;
}

void ferry_nvtx_push(const char *name)
{
    const nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                         .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                         .message.ascii = name};
    nvtxDomainRangePushEx(domain, &range);
}

void ferry_nvtx_pop(void)
{
    nvtxDomainRangePop(domain);
}

#else

int ferry_nvtx_start(void)
{
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "Ferry was built without NVTX, which comes with the CUDA toolkit");
}

void ferry_nvtx_push(const char *name)
{
    (void)name;
}

void ferry_nvtx_pop(void)
{
}

#endif
