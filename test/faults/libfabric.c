/* Injects faults into set-up calls to the mock libfabric. test/libfabric covers failed transfers. */
#include "test/faults/libraries.h"

#ifdef FERRY_HAS_LIBFABRIC

#include <errno.h>
#include <string.h>

#include "test/faults/injector.h"
#include "test/libfabric/mock/mock.h"

static int fail_set_up_call(const char *call)
{
    const bool is_transfer = strncmp(call, "fi_", 3) != 0 || strstr(call, "msg");
    return !is_transfer && SHOULD_FAIL(call, FAULT_OF_CALL, "memory") ? -ENOMEM : 0;
}

void libfabric_intercept(void)
{
    fabric_mock_set_fault_hook(fail_set_up_call);
}

long libfabric_objects(void)
{
    return (long)fabric_mock_counts().objects;
}

#else

void libfabric_intercept(void)
{
}

long libfabric_objects(void)
{
    return 0;
}

#endif
