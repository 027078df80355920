// The kernel for port operations. The direct path makes it slow to compile, so it has a file of its own.
#include "finish.h"
#include "port_ops.h"

extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)
    ferry_put_signal_wait(const __grid_constant__ ferry_port_ops_args args)
{
    finish(&args.dev, run_port_ops(&args, {threadIdx.x, blockDim.x}, blockIdx.x));
}
