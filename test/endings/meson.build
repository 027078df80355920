endings_cases = files('aborts.c', 'cast.c', 'exits.c', 'kernels.c', 'leaving.c', 'soak.c', 'stops.c', 'vigil.c')
endings = executable(
  'endings',
  endings_cases,
  has_cuda ? compile_cuda.process('kernels.c') : [],
  link_whole: rig_library,
  dependencies: [ferry_internal, harness, checks],
)

# All but the cases with a stopped peer, which sleep for seconds.
quick = ['exit', 'main_may', 'in_a_handler', 'stuck_driver', 'an_abort_ends', 'soak']

# A set-up as in test/conformance; then parts of the names of the cases to run, or none for all.
setups = {
  'shm cpu processes TEST_SOAK_TRIGGERS=3e6': [],
  'unruly cpu processes': ['every_kind', 'idle_rank', 'chain', 'main_may', 'finalise', 'in_a_handler', 'soak'],
  'cuda_ipc gpu processes TEST_SOAK_TRIGGERS=2e7': [],
  'shm gpu processes': ['every_kind', 'idle_rank', 'soak'],
}
if has_ucx_tests
  setups += {'ucx cpu processes UCX_TLS=tcp': quick + ['holds_every_call'], 'ucx gpu processes': ['exit', 'main_may', 'soak']}
endif
if has_libfabric_tests
  setups += {'libfabric cpu processes FI_PROVIDER=tcp': quick + ['holds_every_call']}
endif
if has_verbs
  setups += {'verbs cpu threads': quick}
endif
if has_cuda
  setups += {'double cuda_ipc cpu processes': quick}
  endings_on_double = executable(
    'endings-on-double',
    endings_cases,
    '../../harness/stream.c', # without the CUDA runtime
    implicit_include_directories: false,
    link_whole: rig_on_double,
    dependencies: [ferry_internal, double_harness, checks],
  )
endif
if is_under_tsan
  setups = {'shm cpu threads': ['every_kind', 'set_up_calls', 'tied', 'idle_rank', 'in_a_handler', 'may_finalise']}
elif is_sanitized
  setups = {'shm cpu processes': quick}
  # LeakSanitizer crashes at an exit while UCX's threads run.
  setups += has_ucx_tests ? {'ucx cpu processes UCX_TLS=tcp': ['every_kind', 'exit_handlers']} : {}
  setups += has_libfabric_tests ? {'libfabric cpu processes FI_PROVIDER=tcp': ['every_kind', 'an_abort_ends']} : {}
endif

foreach setup, cases : setups
  is_on_double = setup.startswith('double')
  producer = setup.contains('gpu') ? 'gpu' : 'cpu'
  arguments = []
  # MPS gives a process only two queues, and streams that share one hold each other up.
  variables = environment({'CUDA_DEVICE_MAX_CONNECTIONS': '8'})
  foreach word : setup.split()
    if word.contains('=')
      variables.set(word.split('=')[0], word.split('=')[1])
    elif word != 'double'
      arguments += word
    endif
  endforeach
  if setup.startswith('verbs')
    variables.prepend('LD_LIBRARY_PATH', meson.project_build_root() / 'test/verbs')
  elif is_on_double
    variables.prepend('LD_LIBRARY_PATH', double_folder)
  endif
  test(
    'endings ' + setup,
    is_on_double ? endings_on_double : endings,
    args: arguments + cases,
    env: variables,
    depends: setup.startswith('verbs') ? [verbs_double] : [],
    protocol: 'tap',
    suite: is_on_double ? 'double' : producer,
    is_parallel: producer != 'gpu', # the soak reads how much of the GPU is free
    timeout: 1500,
  )
endforeach

if not is_under_tsan
  subdir('chaos')
endif
