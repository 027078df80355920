# It shares nothing between threads, and would take most of TSan's time.
reference = static_library(
  'reference',
  ['inputs.c', 'reference.c'],
  c_args: '-fno-sanitize=thread',
  include_directories: [public_headers, project_headers],
)

collective_fixture = static_library(
  'collective-fixture',
  ['batch.c', 'fixture.c', 'kernels.c', 'sweeps.c', 'transfers.c'],
  has_cuda ? compile_cuda.process('kernels.c') : [],
  link_with: reference,
  dependencies: [ferry_internal, harness, checks],
)

collectives = executable(
  'collectives',
  [
    'failures.c',
    'flags.c',
    'float_modes.c',
    'groups.c',
    'hazards.c',
    'lifetimes.c',
    'memory_limit.c',
    'bad_input.c',
    'port_ops.c',
    'progress.c',
    'results.c',
    'separate_rails.c',
  ],
  link_whole: [collective_fixture, fixture_library],
  dependencies: [ferry_internal, harness, checks, cc.find_library('m')],
)

through_host = ['with_three', 'a_few_calls', 'a_long_reduce', 'edge', 'disagree_all', 'an_exit_end', 'overwritten', 'only_with_its_flag']

# A set-up as in test/conformance; then parts of the names of the cases to run, or none for all.
setups = {
  'shm cpu processes': [],
  'shm cpu threads': ['with_three', 'islands_of_two', 'change_no_bit', 'edge', 'disagree', 'an_exit', 'side_by_side', 'pass_them'],
  'cuda_ipc gpu processes': [],
  'cuda_ipc gpu threads': ['with_two', 'a_few_calls'],
  'shm cpu processes FERRY_P2P_LEVEL=none': through_host,
  'cuda_ipc gpu processes FERRY_P2P_LEVEL=none': [],
  'cuda_ipc gpu threads FERRY_P2P_LEVEL=none': ['with_two', 'a_few_calls'],
  'tcp cpu processes': ['across_islands_of', 'found_across', 'across_islands_too'],
  'tcp gpu processes': ['across_islands_of', 'graphs'],
}
if has_ucx_tests
  setups += {
    'ucx cpu processes UCX_TLS=tcp': ['across_islands_of', 'found_across', 'across_islands_too'],
    'ucx gpu processes': ['across_islands_of', 'graphs'],
  }
endif
if has_libfabric_tests
  setups += {'libfabric cpu processes FI_PROVIDER=tcp': ['a_few_calls', 'found_across']}
endif
if has_verbs_mock
  setups += {'verbs cpu threads': ['across_islands'], 'verbs gpu threads CUDA_DEVICE_MAX_CONNECTIONS=32': ['across_islands_of_one']}
endif
# TSan is slow, and sees the ranks' dealings with each other only where they are threads.
if is_under_tsan
  setups = {'shm cpu threads': setups['shm cpu threads']}
  setups += has_verbs_mock ? {'verbs cpu threads': ['a_few_calls', 'found_across']} : {}
endif

foreach setup, cases : setups
  suite_runs += {
    'name': 'collectives ' + setup,
    'program': collectives,
    'setup': setup,
    'cases': cases,
    'mocks': setup.startswith('verbs') ? [verbs_mock] : [],
    'is_parallel': not setup.contains('gpu'), # a case fills the GPU
  }
endforeach

# Its ranks are processes, whose dealings with each other TSan does not see.
if not is_under_tsan
  traffic = executable(
    'traffic',
    ['traffic.c', '../startup/job.c', '../startup/nodes.c', plain_main],
    dependencies: [checks, ferry_internal],
  )
  test('collectives traffic between islands', traffic, protocol: 'tap', suite: 'cpu', timeout: 600)
endif

# These replace some of the library's functions, to see on CPU ranks what the public API does not show.
wrapped = {
  'traffic': ['copy_span', 'copy_to_all', 'reduce_span', 'team_port_of'],
  'stripes': ['layout_scratch', 'exchange_on_cpu'],
}
foreach name, functions : wrapped
  link_args = []
  foreach function : functions
    link_args += '-Wl,--wrap=ferry_' + function
  endforeach
  suite_runs += {
    'name': 'island @0@ shm cpu threads'.format(name),
    'program': executable(
      'island-' + name,
      'island_@0@.c'.format(name),
      link_args: link_args,
      link_whole: [collective_fixture, fixture_library],
      dependencies: [ferry_internal, harness, checks, cc.find_library('m')],
    ),
    'setup': 'shm cpu threads',
    # The counts are the same under a sanitizer, so it gets only a short case.
    'cases': is_sanitized and name == 'traffic' ? ['go_by_slices'] : [],
  }
endforeach
