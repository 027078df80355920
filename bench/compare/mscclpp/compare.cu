// The work of ferry-bench signal, latency, put and idle, done with MSCCL++: a CUDA IPC port channel with 512
// slots, from a rank to itself. Usage: mscclpp-compare [TEST...] [INTERFACE:ADDRESS:PORT]. The address
// is where its bootstrap listens.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mscclpp/core.hpp>
#include <mscclpp/gpu_utils.hpp>
#include <mscclpp/port_channel.hpp>
#include <set>
#include <string>
#include <thread>
#include <vector>

using Port = mscclpp::PortChannelDeviceHandle;

namespace
{

constexpr int fifo_size = 512;
constexpr int64_t no_spin_limit = -1;
constexpr uint64_t half = 512 << 20; // the source, then the destination

// Waits for the whole count at once, as ferry-bench does, so that only delivery is timed.
__global__ void signal_peer(Port port, unsigned iters, uint64_t total)
{
    for (unsigned i = 0; i < iters; i++)
        port.fifo_.push({mscclpp::TriggerFlag, 0, 0, 0, 0, 1, port.semaphoreId_}, no_spin_limit);
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *port.semaphore_.expectedInboundToken += total - 1;
        port.wait(no_spin_limit);
    }
}

// The same shuffled slots as ferry-bench put.
__global__ void put_scattered(Port port, unsigned iters, uint64_t bytes, uint64_t slots)
{
    for (unsigned i = 0; i < iters; i++) {
        const uint64_t slot = (i * blockDim.x + threadIdx.x) % slots;
        port.put(half + ~(slot * 0x9e3779b1) % slots * bytes, slot * bytes, bytes);
    }
    __syncthreads();
    if (threadIdx.x == 0)
        port.flush(no_spin_limit);
}

__device__ uint64_t now_ns()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ void send(Port &port, uint64_t *data, uint64_t bytes, uint64_t round)
{
    if (bytes == 0) {
        port.signal();
        return;
    }
    data[0] = data[bytes / sizeof(*data) - 1] = round;
    port.putWithSignal(half, 0, bytes);
}

__global__ void ping_pong(Port port, uint64_t *data, uint64_t bytes, unsigned rounds, uint64_t *times)
{
    const uint64_t *received = data + half / sizeof(*data);
    uint64_t wrong = 0;
    for (uint64_t round = 1; round <= rounds; round++) {
        const uint64_t start = now_ns();
        send(port, data, bytes, round);
        port.wait(no_spin_limit);
        if (bytes > 0)
            wrong += ((received[0] ^ round) | (received[bytes / sizeof(*data) - 1] ^ round)) != 0;
        times[round] = now_ns() - start;
    }
    times[0] = wrong;
}

struct Comparison {
    mscclpp::CudaStreamWithFlags stream{cudaStreamNonBlocking};
    std::shared_ptr<uint64_t> data = mscclpp::detail::gpuCallocShared<uint64_t>(2 * half / sizeof(uint64_t));
    Port port;

    void finish()
    {
        cudaError_t state;
        while ((state = cudaStreamQuery(stream)) == cudaErrorNotReady)
            std::this_thread::sleep_for(std::chrono::microseconds(100));
        MSCCLPP_CUDATHROW(state);
    }

    // The seconds that the second of two runs takes.
    template <typename Launch> double time(Launch launch)
    {
        std::chrono::duration<double> took{};
        for (int pass = 0; pass < 2; pass++) {
            const auto start = std::chrono::steady_clock::now();
            launch();
            finish();
            took = std::chrono::steady_clock::now() - start;
        }
        return took.count();
    }

    void signals(unsigned blocks, unsigned threads, unsigned wanted)
    {
        const unsigned iters = std::max(1U, wanted / (blocks * threads));
        const uint64_t total = uint64_t{iters} * blocks * threads;
        const double took = time([&] { signal_peer<<<blocks, threads, 0, stream>>>(port, iters, total); });
        std::printf("signal  %4u blocks %4u threads %10.3f M signals/s seen\n", blocks, threads,
                    total / took / 1e6);
    }

    void puts(uint64_t bytes, unsigned threads, unsigned count)
    {
        const uint64_t slots = std::min<uint64_t>(half / bytes, 65536);
        const double took =
            time([&] { put_scattered<<<1, threads, 0, stream>>>(port, count / threads, bytes, slots); });
        std::printf("put     %10u bytes %4u threads %8.3f M puts/s %9.2f GB/s\n",
                    static_cast<unsigned>(bytes), threads, count / took / 1e6, count / took * bytes / 1e9);
    }

    // With no library at all.
    void bare_copies(uint64_t bytes, unsigned count)
    {
        char *base = reinterpret_cast<char *>(data.get());
        const double took = time([&] {
            for (uint64_t i = 0; i < count; i++)
                MSCCLPP_CUDATHROW(cudaMemcpyAsync(base + half + (i + 1) * bytes % half,
                                                  base + i * bytes % half, bytes, cudaMemcpyDeviceToDevice,
                                                  stream));
        });
        std::printf("bare    %10u bytes %9.2f GB/s\n", static_cast<unsigned>(bytes),
                    count / took * bytes / 1e9);
    }

    void latency(uint64_t bytes)
    {
        constexpr unsigned rounds = 20000;
        auto on_gpu = mscclpp::detail::gpuCallocShared<uint64_t>(rounds + 1);
        std::vector<uint64_t> times(rounds + 1);
        ping_pong<<<1, 1, 0, stream>>>(port, data.get(), bytes, rounds, on_gpu.get());
        finish();
        mscclpp::gpuMemcpy(times.data(), on_gpu.get(), times.size(), cudaMemcpyDeviceToHost);
        if (times[0] != 0)
            throw std::runtime_error("a signal arrived ahead of its data");
        std::sort(times.begin() + 1, times.end());
        std::printf("latency %5u bytes  p50 %.2f us  p99 %.2f us\n", static_cast<unsigned>(bytes),
                    times[rounds / 2] / 1e3, times[rounds * 99 / 100] / 1e3);
    }

    void idle()
    {
        const std::clock_t start = std::clock();
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        std::printf("idle    %.1f %% of a core\n", 200.0 * (std::clock() - start) / CLOCKS_PER_SEC);
    }

    void run(const std::set<std::string> &tests, const std::string &address)
    {
        constexpr int peer = 0;
        auto bootstrap = std::make_shared<mscclpp::TcpBootstrap>(0, 1);
        bootstrap->initialize(address);
        mscclpp::Communicator communicator(bootstrap);
        mscclpp::ProxyService proxy(fifo_size);
        auto connection = communicator.connect(mscclpp::Transport::CudaIpc, peer).get();
        auto ours = communicator.registerMemory(data.get(), 2 * half, mscclpp::Transport::CudaIpc);
        communicator.sendMemory(ours, peer);
        auto theirs = communicator.recvMemory(peer).get();
        const auto semaphore = proxy.buildAndAddSemaphore(communicator, connection);
        port = proxy.portChannel(semaphore, proxy.addMemory(theirs), proxy.addMemory(ours)).deviceHandle();
        proxy.startProxy(true);

        std::printf("MSCCL++ %s, FIFO of %d\n", mscclpp::version().c_str(), fifo_size);
        if (tests.count("signal")) {
            for (unsigned threads : {1, 8, 64, 128, 256, 512})
                signals(1, threads, 50000);
            signals(128, 1, 4096);
        }
        if (tests.count("latency"))
            for (uint64_t bytes : {0, 8, 1024, 65536})
                latency(bytes);
        if (tests.count("put")) {
            for (unsigned threads : {1, 512}) {
                puts(1 << 10, threads, 16384);
                puts(1 << 20, threads, 16384);
            }
            puts(256 << 20, 512, 1024);
            bare_copies(256 << 20, 1024);
        }
        if (tests.count("idle"))
            idle();
        proxy.stopProxy();
    }
};

} // namespace

int main(int argc, char **argv)
{
    const std::set<std::string> all = {"signal", "latency", "put", "idle"};
    std::set<std::string> tests;
    std::string address = "lo:127.0.0.1:50505";
    for (const std::string &word : std::vector<std::string>(argv + 1, argv + argc)) {
        if (all.count(word)) {
            tests.insert(word);
        } else if (word.find(':') != std::string::npos) {
            address = word;
        } else {
            std::fputs("Usage: mscclpp-compare [signal|latency|put|idle]... [INTERFACE:ADDRESS:PORT]\n",
                       stderr);
            return 2;
        }
    }
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    try {
        Comparison().run(tests.empty() ? all : tests, address);
    } catch (const std::exception &error) {
        std::fprintf(stderr, "mscclpp-compare: %s\n", error.what());
        return 1;
    }
    return 0;
}
