# It shares nothing between threads, and would take most of TSan's time.
reference = static_library(
  'reference',
  ['inputs.c', 'reference.c'],
  c_args: '-fno-sanitize=thread',
  include_directories: [public_headers, project_headers],
)

collectives = executable(
  'collectives',
  [
    'failures.c',
    'hazards.c',
    'kernels.c',
    'lifetimes.c',
    'refusals.c',
    'results.c',
    'rig.c',
    'sweeps.c',
    'transfers.c',
    'trials.c',
  ],
  has_cuda ? compile_cuda.process('kernels.c') : [],
  link_with: reference,
  link_whole: rig_library,
  dependencies: [ferry_internal, harness, checks, cc.find_library('m')],
)

# A transport, a producer and a kind of rank; then parts of the names of the cases to run, or none for all.
setups = {
  'shm cpu processes': [],
  'shm cpu threads': ['with_three', 'islands_of_two', 'change_no_bit', 'edge', 'disagree', 'an_exit', 'side_by_side'],
  'cuda_ipc gpu processes': [],
  'cuda_ipc gpu threads': ['with_two', 'a_few_calls'],
}
if has_ucx_tests
  setups += {
    'ucx cpu processes': ['across_islands_of', 'found_across', 'across_islands_too'],
    'ucx gpu processes': ['across_islands_of', 'graphs'],
  }
endif
if has_libfabric_tests
  setups += {'libfabric cpu processes': ['a_few_calls', 'found_across']}
endif
if has_verbs
  setups += {'verbs cpu threads': ['across_islands'], 'verbs gpu threads': ['across_islands_of_one']}
endif
# TSan is slow, and sees the ranks' dealings with each other only where they are threads.
if is_under_tsan
  setups = {'shm cpu threads': setups['shm cpu threads']}
  setups += has_verbs ? {'verbs cpu threads': ['a_few_calls', 'found_across']} : {}
endif

foreach setup, cases : setups
  variables = environment()
  # MPS gives a process only two queues, and streams that share one hold each other up.
  if setup.contains('gpu')
    variables.set('CUDA_DEVICE_MAX_CONNECTIONS', setup == 'verbs gpu threads' ? '32' : '8')
  endif
  if setup in ['ucx cpu processes', 'libfabric cpu processes']
    variables.set('UCX_TLS', 'tcp')
    variables.set('FI_PROVIDER', 'tcp')
  endif
  if setup.startswith('verbs')
    variables.prepend('LD_LIBRARY_PATH', meson.project_build_root() / 'test/verbs')
  endif
  test(
    'collectives ' + setup,
    collectives,
    args: setup.split() + cases,
    env: variables,
    depends: setup.startswith('verbs') ? [verbs_double] : [],
    protocol: 'tap',
    suite: setup.contains('gpu') ? 'gpu' : 'cpu',
    is_parallel: not setup.contains('gpu'), # a case fills the GPU
    timeout: 1500,
  )
endforeach
