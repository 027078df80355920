/* The kernels, for a rank whose side is the host. */
#include "base/float_mode.h"
#include "ep/combine.h"
#include "ep/dispatch.h"
#include "ep/exchange.h"

void ferry_ep_run_on_cpu(enum ferry_ep_kernel kernel, const struct ferry_ep_call *call)
{
    static void (*const kernels[FERRY_EP_KERNELS])(ep_call) = {send_tokens, send_results, exchange,
                                                               pack_tokens, sum_results};
    const ferry_float_mode mode = ferry_float_mode_reset();
    kernels[kernel](call);
    ferry_float_mode_restore(mode);
}
