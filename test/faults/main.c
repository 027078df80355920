/*
 * Lists the fault injection cases, one for each scenario and set-up. Arguments select cases by parts of their
 * names.
 */
#include <unistd.h>

#include "test/faults/libraries.h"
#include "test/faults/scenarios.h"
#include "test/faults/sweep.h"

#define SHM "FERRY_TRANSPORT=shm "
#define ON_GPU "FERRY_GPU=0 "
#define OWN_GPUS ON_GPU "MOCK_GPUS=3 "
#define VERBS "FERRY_TRANSPORT=verbs "
#define LIBFABRIC "FERRY_TRANSPORT=libfabric "
#define UCX "FERRY_TRANSPORT=ucx FERRY_NIC=lo UCX_TLS=tcp "

#define CASE(label, ...)                                              \
    TEST(label)                                                       \
    {                                                                 \
        sweep(&(const struct scenario){.name = #label, __VA_ARGS__}); \
    }

#define START(label, method, ranks, ...) \
    CASE(label, .start = method, .body = send_messages, .size = ranks, __VA_ARGS__)
#define RUN(label, what, ranks, ...) CASE(label, .body = what, .size = ranks, __VA_ARGS__)

START(start_by_allgather, start_from_allgather, 3,
      .settings = access("/sys/devices/system/node/node0", F_OK) != 0
                      ? "FERRY_PROXY_THREADS=2"
                      : "FERRY_PROXY_THREADS=2 FERRY_NUMA_NODE=0")
START(start_by_address, start_from_address, 3, .settings = "", .on_own_nodes = true,
      .skips_lasting_heap_faults = true)
START(start_by_id, start_from_id, 3, .settings = "", .skips_lasting_heap_faults = true)
START(start_by_id_from_elsewhere, start_from_id_made_elsewhere, 3, .settings = "",
      .skips_socket_faults = true, .skips_lasting_heap_faults = true)
START(start_by_launcher, start_from_launcher, 3, .settings = "", .skips_lasting_heap_faults = true)
START(start_by_launcher_across_nodes, start_from_launcher_across_nodes, 2, .settings = "",
      .on_own_nodes = true, .skips_lasting_heap_faults = true)
START(start_with_a_broadcast_tree, start_from_launcher, 18, .settings = "", .skips_lasting_heap_faults = true)
RUN(splitting, split, 4, .settings = "")
RUN(shrinking, shrink, 4, .settings = "", .skips_socket_faults = true)
RUN(growing, grow, 3, .settings = "", .skips_socket_faults = true, .skips_lasting_heap_faults = true)
START(start_with_a_trace, start_from_allgather, 2, .settings = "FERRY_TRACE=trace FERRY_COUNTERS=yes")
RUN(tracing, write_trace, 2, .settings = "")
RUN(hang_report, report_hang, 2, .settings = "", .skips_socket_faults = true)

RUN(shm_channels, use_channels, 2, .settings = SHM)
RUN(shm_foreign_memory, use_foreign_memory, 2, .settings = SHM)
RUN(shm_memory_channels, use_memory_channels, 2, .settings = SHM)
RUN(shm_added_peers, use_added_peers, 2, .settings = SHM)
RUN(shm_leftovers, leave_everything, 2, .settings = SHM)
RUN(shm_abort, abort_everything, 2, .settings = SHM)
RUN(shm_teams, use_teams, 3, .settings = SHM, .skips_socket_faults = true)
RUN(shm_collectives, use_collectives, 3, .settings = SHM "FERRY_CHECK_CALLS=yes", .skips_socket_faults = true)
RUN(shm_islands, use_collectives, 3, .settings = SHM "FERRY_ISLAND_SIZE=2", .skips_socket_faults = true)
RUN(shm_experts, use_experts, 3, .settings = SHM "FERRY_ISLAND_SIZE=2", .skips_socket_faults = true)

#ifdef FERRY_HAS_CUDA
START(cuda_start, start_from_allgather, 2, .settings = ON_GPU "FERRY_COPY=engine")
START(cuda_start_with_any_gpu, start_from_allgather, 2, .settings = "FERRY_GPU=auto")
RUN(cuda_channels, use_channels, 2, .settings = ON_GPU)
RUN(cuda_teams_by_fabric, use_teams, 2, .settings = OWN_GPUS "MOCK_IMEX=1 MOCK_MULTICAST=2",
    .on_own_nodes = true)
RUN(cuda_foreign_memory, use_foreign_memory, 2, .settings = ON_GPU)
RUN(cuda_foreign_memory_of_threads, use_foreign_memory, 2, .settings = OWN_GPUS, .as_threads = true)
RUN(cuda_memory_channels, use_memory_channels, 2, .settings = ON_GPU)
RUN(cuda_added_peers, use_added_peers, 2, .settings = ON_GPU)
RUN(cuda_leftovers, leave_everything, 2, .settings = ON_GPU)
RUN(cuda_multicast_teams, use_teams, 2, .settings = OWN_GPUS "MOCK_MULTICAST=2")
RUN(cuda_suspend, suspend_and_resume, 2, .settings = OWN_GPUS "MOCK_MULTICAST=2")
RUN(cuda_collectives, use_collectives, 2, .settings = ON_GPU)
RUN(cuda_islands, use_collectives, 2, .settings = ON_GPU "FERRY_ISLAND_SIZE=1")
RUN(cuda_experts, use_experts, 2, .settings = ON_GPU)
#endif

#ifdef TEST_HAS_VERBS_MOCK
START(verbs_start, start_from_allgather, 2, .settings = VERBS, .as_threads = true)
RUN(verbs_channels, use_channels, 2, .settings = "", .as_threads = true, .on_own_nodes = true)
RUN(verbs_added_peers, use_added_peers, 2, .settings = VERBS, .as_threads = true, .on_own_nodes = true)
RUN(verbs_abort, abort_everything, 2, .settings = VERBS, .as_threads = true)
RUN(verbs_islands, use_collectives, 2, .settings = VERBS, .as_threads = true)
#ifdef FERRY_HAS_CUDA
RUN(verbs_gpu_by_dmabuf, use_channels, 2, .settings = VERBS ON_GPU "VERBS_DMABUF=1", .as_threads = true)
RUN(verbs_gpu_by_peermem, use_channels, 2, .settings = VERBS ON_GPU "VERBS_PEERMEM=1", .as_threads = true)
RUN(verbs_gpu_staged, use_channels, 2, .settings = VERBS ON_GPU, .as_threads = true)
RUN(verbs_gpu_islands, use_collectives, 2, .settings = VERBS ON_GPU "VERBS_DMABUF=1", .as_threads = true)
#endif
#endif

RUN(tcp_channels, use_channels, 2, .settings = "FERRY_TRANSPORT=tcp")
RUN(tcp_abort, abort_everything, 2, .settings = "FERRY_TRANSPORT=tcp")

#ifdef FERRY_HAS_UCX
START(ucx_start, start_from_allgather, 2, .settings = UCX)
RUN(ucx_channels, use_channels, 2, .settings = UCX)
#endif

#ifdef FERRY_HAS_LIBFABRIC
START(libfabric_start, start_from_allgather, 2, .settings = LIBFABRIC, .as_threads = true)
RUN(libfabric_channels, use_channels, 2, .settings = LIBFABRIC "FABRIC_PROVIDERS=cxi-like",
    .as_threads = true)
#endif

int main(int argc, char **argv)
{
    sweeps_prepare();
    cuda_intercept();
    libfabric_intercept();
    return test_run_all(argc - 1, argv + 1);
}
