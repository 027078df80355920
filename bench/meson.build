bench_kernels = ['kernels.c', 'put_kernels.c', 'stream_kernels.c']
ferry_bench = executable(
  'ferry-bench',
  [
    'bandwidth.c',
    'bench.c',
    'fifo.c',
    'flags.c',
    'idle.c',
    'latency.c',
    'main.c',
    'ping.c',
    'put.c',
    'report.c',
    'signal.c',
    'streams.c',
    'surveyors.c',
  ],
  bench_kernels,
  has_cuda ? compile_cuda.process(bench_kernels) : [],
  c_args: mpi.found() ? ['-DBENCH_HAS_MPI'] : [],
  dependencies: [ferry_internal, harness, mpi],
  install: true,
)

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
