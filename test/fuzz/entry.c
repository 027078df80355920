/* libFuzzer's entry points, and the sanitizers' options. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
const char *__asan_default_options(void);
const char *__ubsan_default_options(void);

/* A message may claim 1 GiB. That fails at once here, as it would when memory is short. */
const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=32";
}

const char *__ubsan_default_options(void)
{
    return "halt_on_error=1:print_stacktrace=1";
}

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    static char *settings[] = {"FERRY_GPU=none",     "FERRY_SOCKET_IFNAME=lo",  "FERRY_LOG=error",
                               "FERRY_FIFO_SIZE=64", "FERRY_STAGING_SIZE=4k",   "FERRY_SPIN_US=0",
                               "FERRY_SLEEP_US=20",  "FERRY_IB_QUEUE_DEPTH=16", NULL};
    (void)count;
    (void)arguments;
    environ = settings;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fuzz(&(struct input){data, bytes});
    return 0;
}
