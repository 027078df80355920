bench_kernels = ['kernels.c', 'memory_kernels.c', 'put_kernels.c', 'reduce_kernels.c', 'region_kernels.c', 'stream_kernels.c']
ferry_bench = executable(
  'ferry-bench',
  [
    'allreduce.c',
    'bandwidth.c',
    'bare.c',
    'bare_copies.c',
    'bare_flag.c',
    'bare_stream.c',
    'bench.c',
    'buffers.c',
    'decode.c',
    'fifo.c',
    'flags.c',
    'help.c',
    'idle.c',
    'latency.c',
    'main.c',
    'ping.c',
    'progress.c',
    'put.c',
    'reducer.c',
    'regions.c',
    'report.c',
    'round_trips.c',
    'settle.c',
    'signal.c',
    'startup.c',
    'streams.c',
    'surveyors.c',
    'tiles.c',
  ],
  bench_kernels,
  has_cuda ? compile_cuda.process(bench_kernels) : [],
  dependencies: [ferry_internal, harness, harness_launch],
  install: true,
)

# The library goes by NCCL's name, so that has to be found beside it.
if has_cuda
  executable(
    'nccl-compare',
    'nccl/compare.c',
    link_with: libferry_nccl,
    link_depends: libnccl_link,
    include_directories: private_headers,
    dependencies: [ferry, harness],
  )
endif

mpi_compare = []
if mpi.found()
  mpi_compare = executable('mpi-compare', 'mpi/compare.c', include_directories: project_headers, dependencies: [ferry_internal, mpi])
endif

libfabric_compare = []
if libfabric.found()
  libfabric_compare = executable(
    'libfabric-compare',
    'libfabric/bare.c',
    'libfabric/compare.c',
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
    compile_cuda.process('mscclpp/compare.cu', extra_args: ['-std=c++17', '-DNDEBUG', '-isystem', mscclpp / 'include']),
    dependencies: [cudart, cc.find_library('mscclpp', dirs: mscclpp / 'lib')],
    link_args: '-Wl,--allow-shlib-undefined',
    link_language: 'c',
    build_rpath: mscclpp / 'lib',
  )
endif
