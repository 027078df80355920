nccl_tests = executable(
  'nccl',
  ['conf_files.c', 'early_ends.c', 'grows.c'],
  ['calls.c', 'exits.c', 'handles.c', 'blocked_streams.c', 'lifetimes.c', 'process.c', 'bad_input.c', 'fixture.c', 'settings.c', 'streams.c'],
  ['configs.c', 'one_sided.c', 'queries.c', 'suspend.c'],
  link_with: nccl_layer,
  dependencies: [ferry_internal, harness, checks],
)
# Under TSan, only the cases in which the library's threads meet. The ranks are processes, so in the others
# it reports orderings that it cannot see, such as the credit after which a sender reuses a record.
cases = is_under_tsan ? ['one_thread', 'non_blocking', 'a_refused_rank', 'watchdog', 'ends_a_start', 'an_abort_of_a_grow', 'a_teardown_that'] : []
test('nccl cpu', nccl_tests, args: ['cpu'] + cases, protocol: 'tap', suite: 'cpu', priority: first, timeout: 600)
test('nccl gpu', nccl_tests, args: 'gpu', protocol: 'tap', suite: 'gpu', is_parallel: false, priority: last, timeout: 900)
without_p2p = [
  'every_collective_in_place',
  'every_type_takes',
  'a_groups_',
  'one_thread_drives',
  'a_buffer_works',
  'on_different_streams',
  'graphs_mix',
  'though_ranks_exit',
  'outlive_their_rank',
  'a_send_to_a_rank_that_has_left',
  'an_exit_fails_a_collective',
  'survive_a_suspend',
  'a_put_has_arrived',
  'its_stream',
  'behind_a_failed_one',
]
test(
  'nccl gpu NCCL_P2P_DISABLE=1',
  nccl_tests,
  args: ['gpu'] + without_p2p,
  env: ['NCCL_P2P_DISABLE=1'],
  protocol: 'tap',
  suite: 'gpu',
  is_parallel: false,
  priority: last,
  timeout: 900,
)

if not is_sanitized
  one_gpu = has_cuda ? [shared_module('one-gpu', 'one_gpu.c', dependencies: cuda_headers)] : []
  foreach name : ['abi', 'nccl_tests', 'pytorch']
    test(
      'nccl ' + name,
      python,
      args: ['-B', files(name + '_test.py')],
      env: python_tests,
      depends: [ferry_info, libferry_nccl] + one_gpu,
      protocol: 'tap',
      suite: name == 'abi' ? 'tools' : 'gpu',
      is_parallel: name == 'abi',
      priority: name == 'abi' ? 0 : last,
      timeout: 1800,
    )
  endforeach
endif
