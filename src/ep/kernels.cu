/* The kernels' entry points. */
#define FERRY_BLOCKED_POST_FN FERRY_FN /* a stack would slow the launch */

#include "combine.h"
#include "dispatch.h"
#include "exchange.h"

#define KERNEL(name, ...)                                     \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
        ferry_ep_##name(const __grid_constant__ struct ferry_ep_call call)

/* These never wait for a rank, so the next kernel's blocks may be resident beside them. */
#define DATA_KERNEL(name)              \
    KERNEL(name, 2 * FERRY_EP_THREADS) \
    {                                  \
        await_earlier_kernels();       \
        start_next_kernel();           \
        name(&call);                   \
    }

DATA_KERNEL(send_tokens)
DATA_KERNEL(send_results)
DATA_KERNEL(pack_tokens)
DATA_KERNEL(sum_results)

KERNEL(exchange, FERRY_EP_MAX_RANKS, 1)
{
    exchange(&call);
}
