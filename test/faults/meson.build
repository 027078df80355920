imports = find_program('./imports.py')
faults_headers = [public_headers, project_headers]

faulty_libc = static_library('faulty-libc', 'libc.c', include_directories: faults_headers, implicit_include_directories: false)
faulty_ferry = custom_target(
  input: [libferry.get_static_lib(), faulty_libc],
  output: 'libfaulty-ferry.a',
  command: [imports, 'redirect', '@INPUT@', '@OUTPUT@'],
)
test('faults imports', imports, args: ['check', faulty_ferry], protocol: 'tap', suite: 'faults')

faults = executable(
  'faults',
  'channels.c',
  'cuda.c',
  'data.c',
  'experts.c',
  'injector.c',
  'resources.c',
  'libfabric.c',
  'main.c',
  'observing.c',
  'starts.c',
  'sweep.c',
  'teams.c',
  'run.c',
  'ucx.c',
  'verbs.c',
  implicit_include_directories: false,
  link_whole: faulty_libc,
  link_with: [faulty_ferry] + (has_verbs_mock ? [verbs_mock] : []) + (libfabric.found() ? [libfabric_mock] : []),
  dependencies: [dependencies, checks, has_cuda ? mock_harness : harness],
)
test(
  'faults',
  faults,
  env: {'FAULTS_DEPTH': is_sanitized ? '1' : '2', 'TEST_DEADLINE_S': '600'},
  protocol: 'tap',
  suite: 'faults',
  timeout: 1500,
)
