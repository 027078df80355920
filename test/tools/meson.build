foreach name : ['allreduce', 'bench', 'check', 'docs', 'examples', 'frameworks', 'library', 'moe', 'multimem', 'progress']
  test(
    name,
    python,
    args: ['-B', files(name + '_test.py')],
    env: python_tests,
    depends: [ferry_bench, ferry_check, ferry_info, libferry_nccl, libferry.get_shared_lib(), libferry.get_static_lib(), mpi_compare] + examples,
    protocol: 'tap',
    suite: 'tools',
    timeout: 900,
  )
endforeach

if not is_sanitized
  test('run', python, args: ['-B', files('run_test.py')], env: python_tests, depends: [ferry_run, libferry_nccl], protocol: 'tap', suite: 'tools', timeout: 900)
endif

# It is Python, so one build's run is enough.
test('plot', python, args: ['-B', files('plot_test.py')], env: python_tests, depends: [ferry_bench, ferry_plot], protocol: 'tap', suite: 'plot', timeout: 600)

test('reference', python, args: ['-B', files('reference_test.py')], env: python_tests, protocol: 'tap', suite: 'tools')

test(
  'check schedule',
  executable('schedule', 'schedule.c', '../../tools/check/schedule.c', plain_main, dependencies: [ferry, harness, checks]),
  protocol: 'tap',
  suite: 'tools',
)
