// Two ranks swap a buffer from inside a kernel. Run it alone, or with: mpirun -np 2 exchange
#include <cstdio>
#include <cstdlib>

#include <ferry/device.h>
#include <ferry/ferry.h>

constexpr int count = 1024;

// The first half of the buffer is sent to the second half of the peer's buffer.
__global__ void __launch_bounds__(count)
    exchange(ferry_port port, ferry_ref ref, int *buffer, int rank, int peer, int *failed)
{
    const size_t half = count * sizeof(int);
    buffer[threadIdx.x] = rank * count + threadIdx.x;
    __syncthreads();
    if (threadIdx.x == 0) {
        int status = ferry_put_signal(&port, ref, half, ref, 0, half);
        if (status == FERRY_OK)
            status = ferry_wait(&port, 1);
        *failed = status != FERRY_OK;
    }
    __syncthreads();
    if (buffer[count + threadIdx.x] != peer * count + threadIdx.x)
        *failed = 1;
}

static void check(int status)
{
    if (status != FERRY_OK) {
        std::fprintf(stderr, "%s\n", ferry_last_error());
        std::exit(1);
    }
}

int main()
{
    ferry_comm *comm;
    ferry_region *region;
    ferry_channel *channel;
    void *buffer, *failed;

    check(ferry_comm_create(nullptr, &comm));
    const int rank = ferry_comm_rank(comm);
    const int peer = ferry_comm_size(comm) - 1 - rank;
    check(ferry_alloc(comm, FERRY_MEMORY_GPU, 2 * count * sizeof(int), &buffer));
    check(ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(int), &failed));
    check(ferry_region_share(comm, buffer, 2 * count * sizeof(int), &region));
    check(ferry_channel_open(comm, peer, nullptr, &channel));

    exchange<<<1, count>>>(ferry_channel_port(channel), ferry_region_ref(region), (int *)buffer, rank, peer,
                           (int *)failed);
    const bool right =
        cudaGetLastError() == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess && *(int *)failed == 0;
    std::printf("rank %d: the data from rank %d is %s\n", rank, peer, right ? "right" : "WRONG");

    check(ferry_comm_destroy(comm));
    check(ferry_free(buffer));
    check(ferry_free(failed));
    return right ? 0 : 1;
}
