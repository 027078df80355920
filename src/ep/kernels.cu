/* The kernels' entry points. */
#define FERRY_BLOCKED_POST_FN FERRY_FN /* the exchange has registers to spare */

#include "combine.h"
#include "dispatch.h"
#include "exchange.h"

#define KERNEL(name, blocks_on_sm)                                               \
    extern "C" __global__ void __launch_bounds__(FERRY_EP_THREADS, blocks_on_sm) \
        ferry_ep_##name(const __grid_constant__ struct ferry_ep_call call)       \
    {                                                                            \
        name(&call);                                                             \
    }

KERNEL(send_tokens, 2)
KERNEL(send_results, 2)
KERNEL(exchange, 1)
KERNEL(pack_tokens, 2)
KERNEL(sum_results, 2)
