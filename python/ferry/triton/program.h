/*
 * What the threads of a Triton program do around a call. Triton has every thread make a scalar call, with the
 * same arguments, and owns all of the shared memory. On a CPU, where the tests run, a program is one thread.
 */
#ifndef FERRY_TRITON_PROGRAM_H
#define FERRY_TRITON_PROGRAM_H

/* A function call gives the kernel a stack, and one that passes a struct crashes the LLVM of Triton 3.6. */
#define FERRY_RARE_INLINING always_inline

#include <ferry/device.h>

#ifdef __CUDA_ARCH__

#define EXPORTED extern "C" __attribute__((device, always_inline))
#define IN_GLOBAL_MEMORY static __attribute__((device))

FERRY_FN void program_sync(void)
{
    ferry_cuda_syncthreads();
}

FERRY_FN bool program_any(bool condition)
{
    return ferry_cuda_syncthreads_or(condition);
}

/* After a descriptor's store, Triton waits only until TMA has read the shared memory. */
FERRY_FN void program_finish_stores(void)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
#endif
}

/* A descriptor's load goes through the async proxy, which an acquire does not order. */
FERRY_FN void program_order_loads(void)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

#else

#define EXPORTED extern "C"
#define IN_GLOBAL_MEMORY static
#define program_sync() ((void)0)
#define program_any(condition) (condition)
#define program_finish_stores() ((void)0)
#define program_order_loads() ((void)0)

#endif

#define INLINED __attribute__((always_inline))

/* Only the fields that are used get loaded, all at once. */
template <typename Value> FERRY_FN Value value_at(ferry_u64 address)
{
    return *(const Value *)ferry_global(address);
}

/* Gives all threads the lowest of their statuses, bit by bit. A success takes only one barrier. */
FERRY_FN int program_status(int status)
{
    int worst = 0;
    if (FERRY_USUALLY(!program_any(status != FERRY_OK)))
        return FERRY_OK;
    FERRY_NO_UNROLL
    for (int bit = 64; bit > 0; bit /= 2)
        worst += program_any(-status >= worst + bit) ? bit : 0;
    return -worst;
}

/* Each thread runs `work`, after the program's earlier stores and before its later loads. */
template <typename Work> FERRY_FN int by_program(Work work)
{
    program_finish_stores();
    program_sync();
    const int status = program_status(work());
    program_order_loads();
    return status;
}

/* The same for work that the first thread does for all. */
template <typename Work> FERRY_FN int by_first_thread(Work work)
{
    return by_program([=]() INLINED { return ferry_block().member == 0 ? work() : (int)FERRY_OK; });
}

#endif
