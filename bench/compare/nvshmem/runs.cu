// The kernels of nvshmem-compare, and their launches. They follow those of ferry-bench latency and put.
#include "bench/compare/nvshmem/runs.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <nvshmem.h>
#include <nvshmemx.h>
#include <thread>

#define CHECK(call) check(call, #call)

namespace
{

constexpr uint64_t half_bytes = 64 << 20; // the source, and as much for the destination
constexpr uint64_t max_slots = 65536;
constexpr uint64_t timeout_ns = 2000000000;
constexpr unsigned warp_threads = 32;

struct Faults {
    unsigned long long timeouts, early_signals, wrong_words;
};

// What every kernel is given. Copy n takes source slot n % slots to a destination slot of its own.
struct Plan {
    int rank;
    uint64_t *source, *destination, *signal; // symmetric
    uint64_t *round_trips_ns;
    Faults *faults;
    uint64_t first_round; // above every round of an earlier run, so it also gives each run other data
    uint64_t iters, words, slots;
};

Plan plan;

__device__ uint64_t now_ns()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// The same shuffle as in ferry-bench put.
__device__ uint64_t *destination_of(const Plan &in, uint64_t slot)
{
    return in.destination + (~(slot * 0x9e3779b1) & (in.slots - 1)) * in.words;
}

// Never 0.
__device__ uint64_t source_word(const Plan &in, uint64_t index)
{
    return (index + (in.first_round << 24)) * 0x9e3779b97f4a7c15 | 1;
}

__global__ void fill(Plan in)
{
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < in.slots * in.words;
         i += gridDim.x * blockDim.x) {
        in.source[i] = source_word(in, i);
        in.destination[i] = 0;
    }
}

// Slots beyond `copies` must still be clear. A slot's first and last `stamps` words are left out.
__global__ void verify(Plan in, uint64_t copies, uint64_t stamps)
{
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < in.slots * in.words;
         i += gridDim.x * blockDim.x) {
        const uint64_t slot = i / in.words, word = i % in.words;
        if (word >= stamps && word + stamps < in.words &&
            destination_of(in, slot)[word] != (slot < copies ? source_word(in, i) : 0))
            atomicAdd(&in.faults->wrong_words, 1);
    }
}

// The warp's and the block's calls begin with a barrier, so the other threads see the stamps. No quiet is
// needed before the next stamps, because the peer's answer shows that the source has been read.
template <form by> __device__ void send(const Plan &in, uint64_t round)
{
    const int peer = 1 - in.rank;
    const size_t bytes = in.words * 8;
    if (by == FORM_VALUE) {
        nvshmem_uint64_p(in.destination, round, peer);
        nvshmem_fence();
    }
    if (by == FORM_SIGNAL || by == FORM_VALUE)
        nvshmemx_signal_op(in.signal, round, NVSHMEM_SIGNAL_SET, peer);
    else if (threadIdx.x == 0)
        in.source[0] = in.source[in.words - 1] = round;
    if (by == FORM_THREAD)
        nvshmem_putmem_signal_nbi(in.destination, in.source, bytes, in.signal, round, NVSHMEM_SIGNAL_SET,
                                  peer);
    if (by == FORM_WARP)
        nvshmemx_putmem_signal_nbi_warp(in.destination, in.source, bytes, in.signal, round,
                                        NVSHMEM_SIGNAL_SET, peer);
    if (by == FORM_BLOCK)
        nvshmemx_putmem_signal_nbi_block(in.destination, in.source, bytes, in.signal, round,
                                         NVSHMEM_SIGNAL_SET, peer);
}

// nvshmem_signal_wait_until() has no timeout, so this is its loop with one. Neither has a fence, hence the
// volatile loads of the stamps. After a timeout the remaining rounds do not wait, which ends the kernel with
// no further barrier in the timed part.
__device__ void receive(const Plan &in, uint64_t round, Faults &faults)
{
    if (threadIdx.x != 0 || faults.timeouts > 0)
        return;
    uint64_t start = 0;
    for (unsigned polls = 1; nvshmem_signal_fetch(in.signal) < round; polls++) {
        if (polls % 1024 != 0)
            continue;
        if (start == 0)
            start = now_ns();
        if (now_ns() - start > timeout_ns) {
            faults.timeouts++;
            return;
        }
    }
    const volatile uint64_t *received = in.destination;
    if (in.words > 0)
        faults.early_signals += ((received[0] ^ round) | (received[in.words - 1] ^ round)) != 0;
}

template <form by> __global__ void ping_pong(Plan in)
{
    Faults faults = {};
    for (uint64_t i = 0; i < in.iters; i++) {
        const uint64_t round = in.first_round + i;
        if (in.rank == 1) {
            receive(in, round, faults);
            send<by>(in, round);
            continue;
        }
        const uint64_t start = now_ns();
        send<by>(in, round);
        receive(in, round, faults);
        if (threadIdx.x == 0)
            in.round_trips_ns[i] = now_ns() - start;
    }
    if (threadIdx.x == 0)
        *in.faults = faults;
}

// A warp makes the puts of its 32 threads one after another, so every form moves the same slots.
template <form by> __global__ void scatter(Plan in)
{
    const unsigned in_turn = by == FORM_WARP ? warp_threads : 1;
    const unsigned first = threadIdx.x / in_turn * in_turn;
    for (uint64_t i = 0; i < in.iters; i++)
        for (unsigned thread = first; thread < first + in_turn; thread++) {
            const uint64_t slot = (i * blockDim.x + thread) & (in.slots - 1);
            const uint64_t *from = in.source + slot * in.words;
            if (by == FORM_VALUE)
                nvshmem_uint64_p(destination_of(in, slot), *from, 1);
            if (by == FORM_THREAD)
                nvshmem_putmem_nbi(destination_of(in, slot), from, in.words * 8, 1);
            if (by == FORM_WARP)
                nvshmemx_putmem_nbi_warp(destination_of(in, slot), from, in.words * 8, 1);
        }
    __syncthreads();
    if (threadIdx.x == 0)
        nvshmem_quiet();
}

[[noreturn]] void die(const char *what, const char *why)
{
    std::fprintf(stderr, "nvshmem-compare: %s: %s\n", what, why);
    std::_Exit(1);
}

void check(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        die(call, cudaGetErrorString(error));
}

// Polls as ferry-bench does, so that the host's times can be compared.
void finish_kernel()
{
    CHECK(cudaGetLastError());
    cudaError_t state;
    while ((state = cudaStreamQuery(nullptr)) == cudaErrorNotReady)
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    check(state, "a kernel");
}

auto kernel_of(const run *run) -> void (*)(Plan)
{
    switch (run->form) {
    case FORM_SIGNAL:
        return ping_pong<FORM_SIGNAL>;
    case FORM_VALUE:
        return run->is_ping_pong ? ping_pong<FORM_VALUE> : scatter<FORM_VALUE>;
    case FORM_THREAD:
        return run->is_ping_pong ? ping_pong<FORM_THREAD> : scatter<FORM_THREAD>;
    case FORM_WARP:
        return run->is_ping_pong ? ping_pong<FORM_WARP> : scatter<FORM_WARP>;
    default:
        return ping_pong<FORM_BLOCK>;
    }
}

} // namespace

void runs_open(void *mpi_comm, int rank)
{
    int gpus = 0;
    cudaDeviceProp gpu;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    CHECK(cudaGetDeviceProperties(&gpu, rank % gpus));
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    attributes.mpi_comm = mpi_comm;
    nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attributes);

    plan.rank = rank;
    plan.first_round = 1;
    plan.source = static_cast<uint64_t *>(nvshmem_malloc(2 * half_bytes));
    plan.signal = static_cast<uint64_t *>(nvshmem_calloc(1, sizeof(uint64_t)));
    if (!plan.source || !plan.signal)
        die("nvshmem_malloc", "out of symmetric memory");
    plan.destination = plan.source + half_bytes / 8;
    CHECK(cudaMalloc(&plan.round_trips_ns, MAX_ROUNDS * sizeof(uint64_t)));
    CHECK(cudaMalloc(&plan.faults, sizeof(Faults)));

    int major = 0, minor = 0, patch = 0;
    nvshmemx_vendor_get_version_info(&major, &minor, &patch);
    if (rank == 0)
        std::printf("NVSHMEM %d.%d.%d, 2 ranks, %s peer, on %s%s\n", major, minor, patch,
                    nvshmem_ptr(plan.source, 1) ? "a mapped" : "a network", gpu.name,
                    gpus == 1 ? ", which the ranks share" : "");
}

void runs_close(void)
{
    CHECK(cudaFree(plan.faults));
    CHECK(cudaFree(plan.round_trips_ns));
    nvshmem_free(plan.signal);
    nvshmem_free(plan.source);
    nvshmem_finalize();
}

void run_prepare(const run *run)
{
    plan.first_round += plan.iters;
    plan.iters = run->iters;
    plan.words = run->bytes / 8;
    plan.slots = run->is_ping_pong ? 1 : std::min(max_slots, half_bytes / run->bytes);
    CHECK(cudaMemset(plan.faults, 0, sizeof(Faults)));
    fill<<<128, 256>>>(plan);
    finish_kernel();
}

uint64_t run_time_ns(const run *run)
{
    const auto start = std::chrono::steady_clock::now();
    if (run->is_ping_pong || plan.rank == 0)
        kernel_of(run)<<<1, run->threads>>>(plan);
    finish_kernel();
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

const char *run_fault(const run *run)
{
    Faults faults;
    if (run->is_ping_pong || plan.rank == 1)
        verify<<<128, 256>>>(plan, run->iters * run->threads, run->is_ping_pong ? 1 : 0);
    finish_kernel();
    CHECK(cudaMemcpy(&faults, plan.faults, sizeof(faults), cudaMemcpyDeviceToHost));
    return faults.timeouts > 0        ? "a signal did not arrive in time"
           : faults.early_signals > 0 ? "a signal arrived ahead of its data"
           : faults.wrong_words > 0   ? "the data that arrived is wrong"
                                      : nullptr;
}

void run_round_trips_ns(const run *run, uint64_t *round_trips_ns)
{
    CHECK(cudaMemcpy(round_trips_ns, plan.round_trips_ns, run->iters * sizeof(uint64_t),
                     cudaMemcpyDeviceToHost));
}
