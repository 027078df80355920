/* Looks up the mock driver's calls by name, counts them, and makes them fail on request. */
#include "test/mock/calls.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/mock/mock.h"

enum { DRIVER_VERSION = 13000 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
unsigned long outstanding;

struct call imports_by_fd = {.name = "import fd"};
struct call imports_by_fabric = {.name = "import fabric", .next = &imports_by_fd};
static struct call *calls = &imports_by_fabric;

void call_register(struct call *call)
{
    call->next = calls;
    calls = call;
}

static enum mock_action (*interceptor)(const char *call, const void *caller);
static _Thread_local enum mock_action action;

void mock_intercept(enum mock_action (*decide)(const char *call, const void *caller))
{
    interceptor = decide;
}

static bool has_faulted(const struct call *call)
{
    return call->need == NEEDS_CONTEXT && current() && current()->has_faulted;
}

CUresult call_enter(struct call *call, const void *caller)
{
    action = interceptor ? interceptor(call->name, caller) : MOCK_RUNS;
    pthread_mutex_lock(&lock);
    REQUIRE(action != MOCK_FAILS, OUT_OF_MEMORY);
    REQUIRE(call->need == NEEDS_NOTHING || machine.started, NOT_INITIALIZED);
    REQUIRE(call->need != NEEDS_CONTEXT || current(), INVALID_CONTEXT);
    REQUIRE(call->need != NEEDS_CONTEXT || !current()->destroyed, CONTEXT_IS_DESTROYED);
    REQUIRE(!has_faulted(call), ILLEGAL_ADDRESS);
    if (!call->will_fail || call->successes < call->fails_at)
        return CUDA_SUCCESS;
    call->will_fail = call->fails_for_good;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult call_leave(struct call *call, CUresult result)
{
    if (result == CUDA_SUCCESS && has_faulted(call))
        result = CUDA_ERROR_ILLEGAL_ADDRESS; /* while it waited */
    call->successes += result == CUDA_SUCCESS;
    pthread_mutex_unlock(&lock);
    return action == MOCK_RUNS_AND_FAILS ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

static struct call *find(const char *name)
{
    struct call *call = calls;
    while (call && strcmp(call->name, name) != 0)
        call = call->next;
    return call;
}

/* Only the pinned version is found: another may have another signature. */
__attribute__((visibility("default"))) CUresult
cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                    CUdriverProcAddressQueryResult *symbolStatus)
{
    REQUIRE(symbol && pfn && cudaVersion <= DRIVER_VERSION, INVALID_VALUE);
    REQUIRE(flags == CU_GET_PROC_ADDRESS_DEFAULT || flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM,
            NOT_SUPPORTED);
    const struct call *call = find(symbol);
    CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *pfn = NULL;
    if (call && call->function && cudaVersion == call->version) {
        memcpy(pfn, &call->function, sizeof(*pfn));
        status = CU_GET_PROC_ADDRESS_SUCCESS;
    } else if (call && cudaVersion < call->version) {
        status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
    if (symbolStatus)
        *symbolStatus = status;
    return CUDA_SUCCESS;
}

unsigned long mock_count(const char *call)
{
    const struct call *found = find(call);
    if (!found)
        violation("mock_count: there is no call %s", call);
    pthread_mutex_lock(&lock);
    const unsigned long count = found->successes;
    pthread_mutex_unlock(&lock);
    return count;
}

unsigned long mock_outstanding(void)
{
    pthread_mutex_lock(&lock);
    const unsigned long count = outstanding;
    pthread_mutex_unlock(&lock);
    return count;
}

void mock_fail(const char *call, unsigned after)
{
    struct call *found = find(call);
    if (!found || !found->function)
        violation("mock_fail: there is no call %s", call);
    pthread_mutex_lock(&lock);
    found->will_fail = true;
    found->fails_at = found->successes + after;
    pthread_mutex_unlock(&lock);
}

void mock_fail_for_good(const char *call)
{
    mock_fail(call, 0);
    pthread_mutex_lock(&lock);
    find(call)->fails_for_good = true;
    pthread_mutex_unlock(&lock);
}

static const char *name_of(CUresult result)
{
#define NAME(error) [error] = #error
    static const char *const names[] = {
        NAME(CUDA_SUCCESS),
        NAME(CUDA_ERROR_INVALID_VALUE),
        NAME(CUDA_ERROR_OUT_OF_MEMORY),
        NAME(CUDA_ERROR_NOT_INITIALIZED),
        NAME(CUDA_ERROR_NO_DEVICE),
        NAME(CUDA_ERROR_INVALID_DEVICE),
        NAME(CUDA_ERROR_INVALID_CONTEXT),
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
        NAME(CUDA_ERROR_OPERATING_SYSTEM),
        NAME(CUDA_ERROR_INVALID_HANDLE),
        NAME(CUDA_ERROR_NOT_FOUND),
        NAME(CUDA_ERROR_NOT_READY),
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS),
        NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
        NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED),
        NAME(CUDA_ERROR_TOO_MANY_PEERS),
        NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
        NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
        NAME(CUDA_ERROR_NOT_PERMITTED),
        NAME(CUDA_ERROR_NOT_SUPPORTED),
    };
#undef NAME
    return (size_t)result < sizeof(names) / sizeof(names[0]) ? names[result] : NULL;
}

CALL(GetErrorName, 6000, NEEDS_NOTHING, (CUresult result, const char **name), (result, name))
{
    *name = name_of(result);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CALL(GetErrorString, 6000, NEEDS_NOTHING, (CUresult result, const char **text), (result, text))
{
    *text = name_of(result) ? "said the mock driver" : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
