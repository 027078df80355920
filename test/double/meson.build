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
  'ipc.c',
  'kernels.c',
  'pointers.c',
  'pools.c',
  'ranges.c',
  'streams.c',
  'touch.c',
  'vmm.c',
  c_args: double_arguments,
  include_directories: double_headers,
  implicit_include_directories: false,
  dependencies: [cuda_headers, threads],
  gnu_symbol_visibility: 'hidden',
  soversion: '1',
)
double_environment = {'LD_LIBRARY_PATH': meson.current_build_dir()}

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
    ['rules.c', plain_main],
    c_args: double_arguments,
    implicit_include_directories: false,
    dependencies: [ferry_internal, double_harness, checks],
  ),
  env: double_environment,
  protocol: 'tap',
  suite: 'double',
)

conformance_on_double = executable(
  'conformance',
  [conformance_cases, conformance_rig],
  implicit_include_directories: false,
  dependencies: [ferry_internal, double_harness, checks],
)

# Each entry: the kind of rank, FERRY_COPY, and the number of GPUs.
foreach setup : [['processes', 'auto', '1'], ['processes', 'engine', '1'], ['threads', 'auto', '1'], ['processes', 'auto', '2']]
  test(
    'double cuda_ipc cpu @0@ @1@ gpus=@2@'.format(setup[0], setup[1], setup[2]),
    conformance_on_double,
    args: ['cuda_ipc', 'cpu', setup[0]],
    env: double_environment + {'FERRY_COPY': setup[1], 'DOUBLE_GPUS': setup[2]},
    protocol: 'tap',
    suite: 'double',
    timeout: 1500,
  )
endforeach
