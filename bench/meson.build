# nvcc's objects are named without their folders, so these names must differ.
bench_kernels = [
  'allreduce/reduce_kernels.c',
  'bandwidth/transfer_kernels.c',
  'common/round_trip_kernels.c',
  'fifo/fifo_kernels.c',
  'latency/memory_kernels.c',
  'latency/ping_kernels.c',
  'latency/waiter_kernels.c',
  'moe/moe_kernels.c',
  'put/put_kernels.c',
  'setup/region_kernels.c',
  'signal/signal_kernels.c',
]
ferry_bench = executable(
  'ferry-bench',
  [
    'allreduce/allreduce.c',
    'allreduce/decode.c',
    'allreduce/reducer.c',
    'allreduce/test_data.c',
    'bandwidth/bandwidth.c',
    'bandwidth/transfers.c',
    'bare/bare.c',
    'bare/bare_copies.c',
    'bare/bare_flag.c',
    'bare/bare_stream.c',
    'common/bench.c',
    'common/buffers.c',
    'common/path.c',
    'common/progress.c',
    'common/report.c',
    'common/round_trips.c',
    'common/verifiers.c',
    'fifo/fifo.c',
    'latency/idle.c',
    'latency/latency.c',
    'latency/ping.c',
    'latency/waiters.c',
    'main.c',
    'moe/layer.c',
    'moe/moe.c',
    'options/defaults.c',
    'options/flags.c',
    'options/help.c',
    'options/usage.c',
    'put/put.c',
    'setup/regions.c',
    'setup/startup.c',
    'signal/signal.c',
  ],
  bench_kernels,
  has_cuda ? compile_cuda.process(bench_kernels) : [],
  dependencies: [ferry_private, harness, harness_launcher],
  install: true,
  install_dir: programs_folder,
  install_rpath: programs_rpath,
)

if is_wheel
  subdir_done()
endif

# The library goes by NCCL's name, so that has to be found beside it.
if has_cuda
  executable(
    'nccl-compare',
    'compare/nccl/compare.c',
    link_with: libferry_nccl,
    link_depends: libnccl_link,
    include_directories: private_headers,
    dependencies: [ferry, harness],
  )
endif

mpi_compare = []
if mpi.found()
  mpi_compare = executable('mpi-compare', 'compare/mpi/compare.c', include_directories: project_headers, dependencies: [ferry_internal, mpi])
endif

socket_compare = executable(
  'socket-compare',
  'compare/network/puts.c',
  'compare/network/sockets.c',
  include_directories: project_headers,
  dependencies: ferry_internal,
)

libfabric_compare = []
if libfabric.found()
  libfabric_compare = executable(
    'libfabric-compare',
    'compare/network/bare_libfabric.c',
    'compare/network/libfabric.c',
    'compare/network/puts.c',
    include_directories: project_headers,
    dependencies: [ferry_internal, libfabric],
  )
endif

mscclpp = get_option('mscclpp')
if mscclpp != ''
  assert(has_cuda, 'the mscclpp option needs CUDA')
  assert(
    import('fs').exists(mscclpp / 'include/mscclpp/core.hpp'),
    'the mscclpp option must be the prefix of an installed MSCCL++, with include/mscclpp and lib/ in it',
  )
  executable(
    'mscclpp-compare',
    compile_cuda.process('compare/mscclpp/compare.cu', extra_args: ['-std=c++17', '-DNDEBUG', '-isystem', mscclpp / 'include']),
    dependencies: [cudart, cc.find_library('mscclpp', dirs: mscclpp / 'lib')],
    link_args: '-Wl,--allow-shlib-undefined',
    link_language: 'c',
    build_rpath: mscclpp / 'lib',
  )
endif

nvshmem = get_option('nvshmem')
if nvshmem != ''
  assert(has_cuda and mpi.found(), 'the nvshmem option needs CUDA and MPI')
  assert(
    import('fs').exists(nvshmem / 'include/nvshmem.h'),
    'the nvshmem option must be the prefix of an installed NVSHMEM 3, with include/nvshmem.h and lib/ in it',
  )
  # Kernels call into NVSHMEM's device library, so their code is relocatable and has a link step of its own.
  nvshmem_device = nvshmem / 'lib/libnvshmem_device.a'
  nvshmem_runs = custom_target(
    input: 'compare/nvshmem/runs.cu',
    output: 'nvshmem_runs.o',
    depfile: 'nvshmem_runs.d',
    command: [nvcc, nvcc_arguments, '-std=c++17', '-isystem', nvshmem / 'include', '-MD', '-MF', '@DEPFILE@', '-dc', '@INPUT@', '-o', '@OUTPUT@'],
  )
  nvshmem_linked = custom_target(
    input: nvshmem_runs,
    output: 'nvshmem_linked.o',
    command: [nvcc, nvcc_arguments, '-dlink', '@INPUT@', nvshmem_device, '-o', '@OUTPUT@'],
  )
  executable(
    'nvshmem-compare',
    'compare/nvshmem/compare.c',
    nvshmem_runs,
    nvshmem_linked,
    include_directories: project_headers,
    dependencies: [cudart, mpi],
    # NVSHMEM's Python package has the host library only under its versioned name.
    link_args: [nvshmem_device, nvshmem / 'lib/libnvshmem_host.so.3'],
    build_rpath: nvshmem / 'lib',
  )
endif
