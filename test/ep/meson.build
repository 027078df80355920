# It shares nothing between threads, and would take most of the time in a build for debugging or under TSan.
ep_reference = static_library(
  'ep-reference',
  'reference.c',
  c_args: '-fno-sanitize=thread',
  override_options: ['optimization=2'],
  include_directories: [public_headers, project_headers],
)

with_ep_fixture = {
  'link_with': [static_library('ep-fixture', 'fixture.c', dependencies: [ferry_internal, harness, checks]), ep_reference],
  'link_whole': fixture_library,
  'dependencies': [ferry_internal, harness, checks, cc.find_library('m')],
}

ep_program = executable(
  'ep',
  ['bad_input.c', 'deaths.c', 'exits.c', 'halves.c', 'interruptions.c', 'kernels.c', 'masks.c', 'replays.c', 'results.c'],
  has_cuda ? compile_cuda.process('kernels.c') : [],
  kwargs: with_ep_fixture,
)

on_a_network = ['one_to_four', 'in_halves', 'an_exit_is']

# A set-up as in test/conformance; then parts of the names of the cases to run, or none for all.
setups = {
  'shm cpu processes': [],
  'tcp cpu processes': ['bad_input', 'in_halves', 'an_exit_is', 'a_death'],
  'tcp cpu threads': [],
  'cuda_ipc gpu processes': [],
  'cuda_ipc gpu processes FERRY_P2P_LEVEL=none': ['in_halves'],
  'tcp gpu processes': ['exact_with_near', 'outlasts', 'replays', 'in_halves', 'an_exit_is', 'models_size'],
}
if has_ucx_tests
  setups += {'ucx cpu processes UCX_TLS=tcp': on_a_network}
endif
if has_libfabric_tests
  setups += {'libfabric cpu processes FI_PROVIDER=tcp': on_a_network}
endif
if has_verbs_mock
  setups += {'verbs cpu threads': ['exact_with_near', 'in_halves', 'masked_ranks']}
endif
# TSan sees the ranks' dealings with each other only where they are threads.
if is_under_tsan
  setups = {'shm cpu threads': ['exact_with_near', 'replays', 'in_halves', 'masked_ranks', 'an_exit_and', 'bad_input']}
endif

foreach setup, cases : setups
  suite_runs += {
    'name': 'ep ' + setup,
    'program': ep_program,
    'setup': setup,
    'cases': cases,
    'mocks': setup.startswith('verbs') ? [verbs_mock] : [],
    'is_parallel': not setup.contains('gpu'), # a case fills the GPU
  }
endforeach

if has_verbs_mock and not is_sanitized
  suite_runs += {
    'name': 'ep traffic verbs cpu threads',
    'program': executable(
      'ep-traffic',
      'traffic.c',
      kwargs: with_ep_fixture + {'link_with': with_ep_fixture['link_with'] + [verbs_mock]},
    ),
    'setup': 'verbs cpu threads',
    'mocks': [verbs_mock],
  }
endif
