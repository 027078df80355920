# Several calls and the harness's functions have parameters that mean nothing here.
double_arguments = ['-Wno-unused-parameter']
double_headers = [public_headers, private_headers, project_headers]

double_driver = shared_library(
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
  double_support,
  c_args: double_arguments,
  include_directories: double_headers,
  implicit_include_directories: false,
  dependencies: [cuda_headers, threads],
  gnu_symbol_visibility: 'hidden',
  soversion: '1',
)
double_nvml = shared_library('nvidia-ml', 'nvml.c', implicit_include_directories: false, soversion: '1')
double_folder = meson.current_build_dir()
double_environment = ['LD_LIBRARY_PATH=' + double_folder]

# In place of `harness`. It lacks HARNESS_HAS_CUDA, so kernels are built for the CPU alone.
double_dependencies = [cuda_headers, threads, cc.find_library('dl', required: false)]
double_harness = declare_dependency(
  include_directories: double_headers,
  dependencies: double_dependencies,
  link_with: [
    static_library(
      'harness',
      [harness_sources, 'harness_gpu.c'],
      c_args: harness_arguments + double_arguments,
      include_directories: double_headers,
      implicit_include_directories: false,
      dependencies: double_dependencies,
    ),
    double_driver,
  ],
)

test(
  'double rules',
  executable(
    'rules',
    ['self_test.c', plain_main],
    c_args: double_arguments,
    implicit_include_directories: false,
    dependencies: [ferry_internal, double_harness, checks],
  ),
  env: double_environment,
  protocol: 'tap',
  suite: 'double',
)

rig_on_double = static_library(
  'rig',
  conformance_rig,
  implicit_include_directories: false,
  dependencies: [ferry_internal, double_harness, checks],
)

# As in test/conformance.
suites = {
  'conformance': [
    conformance_cases,
    [
      'cuda_ipc cpu processes',
      'cuda_ipc cpu threads DOUBLE_GPUS=2',
      'cuda_ipc cpu processes DOUBLE_GPUS=2 DOUBLE_IMEX=1',
      'cuda_ipc cpu processes TEST_DATA=pool FERRY_CONTEXT=own',
      'unruly cpu processes TEST_DATA=plain FERRY_STAGING_SIZE=256k',
    ],
  ],
  'fabric': [fabric_cases, ['cuda_ipc cpu processes DOUBLE_GPUS=2 DOUBLE_IMEX=1', 'cuda_ipc cpu processes']],
  'teams': [[team_cases, 'multicast_teams.c'], ['cuda_ipc cpu processes DOUBLE_GPUS=4 DOUBLE_MULTICAST=4']],
  'contexts': [context_cases, ['cuda_ipc cpu processes', 'cuda_ipc cpu processes DOUBLE_GPUS=2 FERRY_CONTEXT=own']],
  'misfortunes': [['atomics.c', 'driver_faults.c'], ['cuda_ipc cpu processes']],
}

foreach name, entry : suites
  program = executable(
    name,
    entry[0],
    c_args: '-DON_DOUBLE',
    implicit_include_directories: false,
    link_args: name in ['fabric', 'teams'] ? [as_two_nodes] : [],
    link_with: name == 'contexts' ? [nccl_layer] : [],
    link_whole: rig_on_double,
    dependencies: [ferry_internal, double_harness, checks],
  )
  if name == 'conformance'
    conformance_on_double = program
  endif
  foreach setup : entry[1]
    arguments = []
    variables = double_environment
    foreach word : setup.split()
      arguments += word.contains('=') ? [] : [word]
      variables += word.contains('=') ? [word] : []
    endforeach
    test('double @0@ @1@'.format(name, setup), program, args: arguments, env: variables, depends: double_nvml, protocol: 'tap', suite: 'double', timeout: 1500)
  endforeach
endforeach
