endings_cases = files('aborts.c', 'scenario.c', 'exits.c', 'kernels.c', 'program_exit.c', 'soak.c', 'stops.c', 'teardowns.c', 'all_waits.c')
endings = executable(
  'endings',
  endings_cases,
  has_cuda ? compile_cuda.process('kernels.c') : [],
  link_whole: fixture_library,
  dependencies: [ferry_internal, harness, checks],
)

# All but the cases with a stopped peer, which sleep for seconds.
quick = ['exit', 'main_may', 'in_a_handler', 'stuck_driver', 'an_abort_ends', 'soak']

# A set-up as in test/conformance; then parts of the names of the cases to run, or none for all.
setups = {
  'shm cpu processes TEST_SOAK_TRIGGERS=3e6': [],
  'reorder cpu processes': ['every_kind', 'idle_rank', 'chain', 'main_may', 'finalise', 'in_a_handler', 'soak'],
  'cuda_ipc gpu processes TEST_SOAK_TRIGGERS=2e7': [],
  'shm gpu processes': ['every_kind', 'idle_rank', 'soak'],
  'tcp cpu processes': [],
  'tcp gpu processes': quick,
}
if has_ucx_tests
  setups += {'ucx cpu processes UCX_TLS=tcp': quick + ['holds_every_call', 'tells_the_others'], 'ucx gpu processes': ['exit', 'main_may', 'soak']}
endif
if has_libfabric_tests
  setups += {'libfabric cpu processes FI_PROVIDER=tcp': quick + ['holds_every_call', 'tells_the_others']}
endif
if has_verbs_mock
  setups += {'verbs cpu threads': quick}
endif
if is_under_tsan
  setups = {'shm cpu threads': ['every_kind', 'set_up_calls', 'tied', 'idle_rank', 'in_a_handler', 'may_finalise', 'a_teardown']}
elif is_sanitized
  setups = {'shm cpu processes': quick + ['a_teardown', 'tells_the_others'], 'tcp cpu processes': quick + ['tells_the_others']}
  # LeakSanitizer crashes at an exit while UCX's threads run.
  setups += has_ucx_tests ? {'ucx cpu processes UCX_TLS=tcp': ['every_kind', 'exit_handlers']} : {}
  setups += has_libfabric_tests ? {'libfabric cpu processes FI_PROVIDER=tcp': ['every_kind', 'an_abort_ends']} : {}
endif

foreach setup, cases : setups
  suite_runs += {
    'name': 'endings ' + setup,
    'program': endings,
    'setup': setup,
    'cases': cases,
    'mocks': setup.startswith('verbs') ? [verbs_mock] : [],
    'is_parallel': not setup.contains('gpu'), # the soak reads how much of the GPU is free
  }
endforeach

if has_cuda and not is_sanitized
  suite_runs += {
    'name': 'endings mock cuda_ipc cpu processes',
    'program': executable(
      'endings-on-mock',
      endings_cases,
      '../../harness/stream.c', # without the CUDA runtime
      implicit_include_directories: false,
      link_whole: fixture_on_mock,
      dependencies: [ferry_internal, mock_harness, checks],
    ),
    'setup': 'cuda_ipc cpu processes',
    'cases': quick,
    'mocks': [mock_driver],
  }
endif

if not is_under_tsan
  subdir('chaos')
endif
