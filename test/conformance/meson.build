# test/mock builds these too.
conformance_fixture = files('crew_kernels.c', 'kernels.c', 'memory_kinds.c', 'main.c', 'memory_kernels.c', 'ranks.c', 'steps.c', 'reorder.c')
conformance_cases = files(
  'bursts.c',
  'channels.c',
  'crews.c',
  'direct.c',
  'fifo.c',
  'handlers.c',
  'idle.c',
  'proxy_threads.c',
  'late_stores.c',
  'layouts.c',
  'memory_channels.c',
  'model.c',
  'ordering.c',
  'process.c',
  'refused_opens.c',
  'regions.c',
  'semaphores.c',
  'staging.c',
  'suspend.c',
  'ways.c',
  'words.c',
)
team_cases = files('team_calls.c', 'team_channels.c', 'team_kernels.c', 'teams.c')
context_cases = files('contexts.c')
fabric_cases = files('fabric.c')
as_two_nodes = '-Wl,--wrap=ferry_node_token'

fixture_library = static_library(
  'fixture',
  conformance_fixture,
  has_cuda ? compile_cuda.process('crew_kernels.c', 'kernels.c', 'memory_kernels.c') : [],
  dependencies: [ferry_internal, harness, checks],
)

ucx_setups = [
  'ucx cpu processes UCX_TLS=tcp',
  'ucx cpu threads UCX_TLS=tcp FERRY_NIC_ATOMICS=yes',
  'ucx gpu processes',
  'ucx gpu processes TEST_DATA=plain',
  'ucx gpu processes TEST_DATA=plain FERRY_GPU_DIRECT=peermem',
]

libfabric_setups = [
  'libfabric cpu processes FI_PROVIDER=tcp',
  'libfabric cpu processes FI_PROVIDER=shm',
  'libfabric gpu processes FI_PROVIDER=tcp TEST_DATA=plain',
  'libfabric gpu processes FI_PROVIDER=shm TEST_DATA=plain FERRY_GPU_DIRECT=peermem',
]

# Each entry: the cases, and their set-ups. A set-up is a transport, a producer, a kind of rank, and variables.
suites = {
  'conformance': [
    conformance_cases,
    [
      'shm cpu processes',
      'shm cpu threads',
      'shm cpu processes FERRY_PATH=proxy',
      'shm cpu processes TEST_DATA=pageable',
      'reorder cpu processes',
      'reorder cpu threads',
      'reorder cpu processes TEST_DATA=pageable FERRY_STAGING_SIZE=256k',
      'cuda_ipc gpu processes',
      'cuda_ipc gpu threads',
      'cuda_ipc gpu processes FERRY_PATH=proxy',
      'cuda_ipc gpu processes FERRY_COPY=engine',
      'cuda_ipc cpu processes',
      'cuda_ipc gpu processes TEST_DATA=pool',
      'shm gpu processes',
      'reorder gpu processes',
      'tcp cpu processes',
      'tcp cpu threads FERRY_NIC_ATOMICS=no',
      'tcp gpu processes',
      'tcp gpu processes TEST_DATA=plain',
    ] + (has_ucx_tests ? ucx_setups : []) + (has_libfabric_tests ? libfabric_setups : []),
  ],
  'teams': [
    [team_cases, has_cuda ? compile_cuda.process('team_kernels.c') : []],
    ['shm cpu processes', 'reorder cpu threads', 'tcp cpu processes', 'cuda_ipc gpu processes'] + (has_ucx_tests ? [ucx_setups[0]] : [])
    + (has_libfabric_tests ? [libfabric_setups[0]] : []),
  ],
  'limits': [['limits.c'], ['shm cpu processes', 'cuda_ipc gpu processes']],
  'isolation': [['isolation.c'], ['shm cpu processes', 'cuda_ipc cpu processes']],
}

if is_under_tsan
  suites += {
    'conformance': [
      conformance_cases,
      ['shm cpu threads', 'shm cpu threads FERRY_PATH=proxy', 'tcp cpu threads', 'reorder cpu threads TEST_DATA=pageable REORDER_NEEDS_STAGING=1 FERRY_STAGING_SIZE=256k'],
    ],
    'limits': [['limits.c'], []],
  }
elif is_sanitized
  suites += {
    'conformance': [
      conformance_cases,
      ['shm cpu processes', 'tcp cpu processes', 'reorder cpu processes TEST_DATA=pageable FERRY_STAGING_SIZE=256k'] + (has_ucx_tests ? [ucx_setups[0]] : []),
    ],
  }
endif

nvrtc = has_cuda ? cc.find_library('nvrtc', dirs: cuda_libraries, required: false) : dependency('', required: false)
if has_cuda
  stuck_setups = ['cuda_ipc gpu processes', 'cuda_ipc gpu processes FERRY_PATH=proxy', 'shm gpu processes', 'tcp gpu processes']
  stuck_setups += has_ucx_tests ? ['ucx gpu processes'] : []
  suites += {
    'gpu': [['gpu.c', 'on_stream.c'], ['cuda_ipc gpu processes', 'cuda_ipc gpu threads']],
    'stuck': [['stuck.c', 'stuck_kernels.c', compile_cuda.process('stuck_kernels.c')], stuck_setups],
    'contexts': [context_cases, ['cuda_ipc gpu processes']],
    'fabric': [fabric_cases, ['cuda_ipc gpu processes']],
  }
endif
if nvrtc.found()
  suites += {'nvrtc': [['nvrtc.c'], ['shm cpu threads', 'cuda_ipc gpu threads']]}
endif

foreach name, entry : suites
  program = executable(
    name,
    entry[0],
    is_under_tsan ? 'tsan_sendmsg.c' : [],
    c_args: '-DINCLUDE_FOLDER="@0@"'.format(meson.project_source_root() / 'include'),
    link_args: (name == 'fabric' ? [as_two_nodes] : []) + (is_under_tsan ? ['-Wl,--wrap=sendmsg'] : []),
    link_with: name == 'contexts' ? [nccl_layer] : [],
    link_whole: fixture_library,
    dependencies: [ferry_internal, harness, checks, nvrtc],
  )
  if name == 'conformance'
    conformance_program = program
  endif
  foreach part : name == 'conformance' ? ['kernel-api', 'direct-path', 'copy-kernel'] : []
    test(
      'compute-sanitizer ' + part,
      find_program('./under-compute-sanitizer'),
      args: [program, part],
      protocol: 'tap',
      suite: 'compute-sanitizer',
      timeout: 1500,
    )
  endforeach
  foreach setup : entry[1]
    arguments = []
    # As threads, each rank has streams of its own, and MPS gives a process only two queues for them.
    variables = setup.contains('threads') ? ['CUDA_DEVICE_MAX_CONNECTIONS=8'] : []
    foreach word : setup.split()
      arguments += word.contains('=') ? [] : [word]
      variables += word.contains('=') ? [word] : []
    endforeach
    # One reads how much of the GPU is free, and one fills it.
    runs_alone = name in ['limits', 'stuck'] and setup.contains('gpu')
    test(
      name + ' ' + setup,
      program,
      args: arguments,
      env: variables,
      protocol: 'tap',
      suite: setup.contains('gpu') or setup.contains('cuda') ? 'gpu' : 'cpu',
      is_parallel: not runs_alone,
      priority: runs_alone ? last : 0,
      timeout: 1500,
    )
  endforeach
endforeach
