observing = executable(
  'observing',
  ['counters.c', 'reports.c', 'traces.c', 'report_reader.c', '../conformance/team_kernels.c'],
  has_cuda ? compile_cuda.process('../conformance/team_kernels.c') : [],
  link_whole: fixture_library,
  dependencies: [ferry_internal, harness, checks],
)

setups = is_under_tsan ? ['shm cpu threads'] : ['shm cpu processes']
if not is_sanitized
  setups += ['reorder cpu threads', 'cuda_ipc gpu processes']
endif
foreach setup : setups
  test('observing ' + setup, observing, args: setup.split(), protocol: 'tap', suite: setup.contains('gpu') ? 'gpu' : 'cpu', timeout: 600)
endforeach

if has_cuda
  test(
    'observing a stuck driver',
    executable('stuck', 'stuck.c', 'report_reader.c', link_whole: fixture_on_mock, dependencies: [ferry_internal, mock_harness, checks]),
    args: ['cuda_ipc', 'cpu', 'processes'],
    env: mock_environment,
    protocol: 'tap',
    suite: 'mock',
    timeout: 600,
  )
endif

if not is_under_tsan
  profiler = has_nvtx ? [shared_module('profiler', 'profiler.c', dependencies: cuda_headers)] : []
  test(
    'trace',
    python,
    args: ['-B', files('trace_test.py')],
    env: python_tests + (has_nvtx ? {'PROFILER': profiler[0].full_path()} : {}),
    depends: [ferry_bench] + profiler,
    protocol: 'tap',
    suite: 'tools',
    timeout: 600,
  )
endif
