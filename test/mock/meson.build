# Several calls and the harness's functions have parameters that mean nothing here.
mock_arguments = ['-Wno-unused-parameter']
mock_headers = [public_headers, private_headers, project_headers]

mock_driver = shared_library(
  'cuda',
  'allocations.c',
  'blocks.c',
  'calls.c',
  'contexts.c',
  'copies.c',
  'devices.c',
  'graphs.c',
  'ipc.c',
  'kernels.c',
  'multicast.c',
  'pointers.c',
  'pools.c',
  'ranges.c',
  'rdma.c',
  'spread.c',
  'streams.c',
  'accesses.c',
  'vmm.c',
  mock_support,
  c_args: mock_arguments,
  include_directories: mock_headers,
  implicit_include_directories: false,
  dependencies: [cuda_headers, threads],
  gnu_symbol_visibility: 'hidden',
  soversion: '1',
)
mock_nvml = shared_library('nvidia-ml', 'nvml.c', implicit_include_directories: false, soversion: '1')
mock_folder = meson.current_build_dir()
mock_environment = ['LD_LIBRARY_PATH=' + mock_folder]

# In place of `harness`. It lacks HARNESS_HAS_CUDA, so kernels are built for the CPU alone.
mock_dependencies = [cuda_headers, threads, cc.find_library('dl', required: false)]
mock_harness = declare_dependency(
  include_directories: mock_headers,
  dependencies: mock_dependencies,
  link_with: [
    static_library(
      'harness',
      [harness_sources, 'harness_gpu.c'],
      c_args: harness_arguments + mock_arguments,
      include_directories: mock_headers,
      implicit_include_directories: false,
      dependencies: mock_dependencies,
    ),
    mock_driver,
  ],
)

test(
  'mock self_test',
  executable(
    'self_test',
    ['self_test.c', plain_main],
    c_args: mock_arguments,
    implicit_include_directories: false,
    dependencies: [ferry_internal, mock_harness, checks],
  ),
  env: mock_environment,
  protocol: 'tap',
  suite: 'mock',
)

check_on_mock = executable(
  'ferry-check',
  [check_sources, 'check_kernel.c'],
  implicit_include_directories: false,
  link_args: '-Wl,--wrap=launch_run',
  dependencies: [ferry, mock_harness, harness_launcher],
)

test(
  'mock check',
  python,
  args: ['-B', files('check_test.py')],
  env: python_tests + {'LD_LIBRARY_PATH': mock_folder},
  depends: [check_on_mock, mock_nvml],
  protocol: 'tap',
  suite: 'mock',
  timeout: 900,
)

fixture_on_mock = static_library(
  'fixture',
  conformance_fixture,
  implicit_include_directories: false,
  dependencies: [ferry_internal, mock_harness, checks],
)

# As in test/conformance.
suites = {
  'conformance': [
    conformance_cases,
    [
      'cuda_ipc cpu processes',
      'cuda_ipc cpu threads MOCK_GPUS=2',
      'cuda_ipc cpu processes MOCK_GPUS=2 MOCK_IMEX=1',
      'cuda_ipc cpu processes TEST_DATA=pool FERRY_COPY=engine',
      'reorder cpu processes TEST_DATA=plain FERRY_STAGING_SIZE=256k',
    ],
  ],
  'fabric': [fabric_cases, ['cuda_ipc cpu processes MOCK_GPUS=2 MOCK_IMEX=1', 'cuda_ipc cpu processes']],
  'domains': [['domains.c'], ['cuda_ipc cpu processes']],
  'teams': [[team_cases, 'multicast_endings.c', 'multicast_teams.c', 'suspend.c'], ['cuda_ipc cpu processes MOCK_GPUS=4 MOCK_MULTICAST=4']],
  'contexts': [context_cases, ['cuda_ipc cpu processes', 'cuda_ipc cpu processes MOCK_GPUS=2 FERRY_COPY=engine']],
  'peer_access': [['peer_access.c'], ['cuda_ipc cpu processes']],
  'takeover': [['takeover.c'], ['cuda_ipc cpu processes']],
  'tcp_threads': [['tcp_threads.c'], ['cuda_ipc cpu processes']],
  'driver_faults': [['atomics.c', 'driver_faults.c', 'gates.c', 'signals.c'], ['cuda_ipc cpu processes']],
}

foreach name, entry : suites
  program = executable(
    name,
    entry[0],
    c_args: '-DON_MOCK',
    implicit_include_directories: false,
    link_args: [
      name in ['fabric', 'domains', 'teams', 'tcp_threads'] ? [as_two_nodes] : [],
      name == 'tcp_threads' ? ['-Wl,--wrap=sched_getaffinity'] : [],
      name == 'teams' ? ['-Wl,--wrap=ferry_oob_allgather'] : [],
    ],
    link_with: name in ['contexts', 'teams'] ? [nccl_layer] : [],
    link_whole: fixture_on_mock,
    dependencies: [ferry_internal, mock_harness, checks],
  )
  if name == 'conformance'
    conformance_on_mock = program
  endif
  foreach setup : entry[1]
    arguments = []
    variables = mock_environment
    foreach word : setup.split()
      arguments += word.contains('=') ? [] : [word]
      variables += word.contains('=') ? [word] : []
    endforeach
    test('mock @0@ @1@'.format(name, setup), program, args: arguments, env: variables, depends: mock_nvml, protocol: 'tap', suite: 'mock', timeout: 1500)
  endforeach
endforeach
