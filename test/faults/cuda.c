/* Injects faults into the mock CUDA driver, and counts its objects. */
#include "test/faults/libraries.h"

#ifdef FERRY_HAS_CUDA

#include <string.h>

#include "test/faults/injector.h"
#include "test/mock/mock.h"

static bool has_any(const char *call, const char *const *words)
{
    while (*words && !strstr(call, *words))
        words++;
    return *words != NULL;
}

/*
 * A call that releases something does so before it fails, as close() does. Otherwise the leak would be the
 * driver's fault. For the same reason, the context push before such a call never fails.
 */
static enum mock_action decide(const char *call, const void *caller)
{
    static const char *const releasing[] = {"Free",       "Destroy", "Release", "Unmap",
                                            "Unregister", "Close",   "Unbind",  NULL};
    static const char *const leaving_context[] = {"CtxPopCurrent", "ExchangeStreamCaptureMode", NULL};
    static _Thread_local bool has_just_entered;
    /* These two only read, and the second precedes every context push. */
    if (!is_victim || !injector_is_in_program(caller) || strstr(call, "GetError") || strstr(call, "CtxGetId"))
        return MOCK_RUNS;
    if (has_just_entered && strstr(call, "ExchangeStreamCaptureMode"))
        return MOCK_RUNS; /* the one on leaving stands for both */
    if (has_just_entered && has_any(call, releasing))
        injector_skip_last_site();
    has_just_entered = strstr(call, "CtxPushCurrent") != NULL;
    if (!injector_should_fail(call, FAULT_OF_CALL, "CUDA_ERROR_OUT_OF_MEMORY", caller))
        return MOCK_RUNS;
    has_just_entered = false;
    return has_any(call, releasing) || has_any(call, leaving_context) ? MOCK_RUNS_AND_FAILS : MOCK_FAILS;
}

void cuda_intercept(void)
{
    mock_intercept(decide);
}

long cuda_objects(void)
{
    static const char *const making[] = {"cuMemAlloc",
                                         "cuMemAllocManaged",
                                         "cuMemAllocAsync",
                                         "cuMemAllocFromPoolAsync",
                                         "cuMemPoolImportPointer",
                                         "cuStreamCreateWithPriority",
                                         "cuStreamCreate",
                                         "cuEventCreate"};
    static const char *const ending[] = {"cuMemFree", "cuStreamDestroy", "cuEventDestroy"};
    long objects = (long)mock_outstanding();
    for (size_t i = 0; i < sizeof(making) / sizeof(making[0]); i++)
        objects += (long)mock_count(making[i]);
    for (size_t i = 0; i < sizeof(ending) / sizeof(ending[0]); i++)
        objects -= (long)mock_count(ending[i]);
    return objects;
}

#else

void cuda_intercept(void)
{
}

long cuda_objects(void)
{
    return 0;
}

#endif
