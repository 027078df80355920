verbs_mock = shared_library(
  'ibverbs',
  'mock/devices.c',
  'mock/memory.c',
  'mock/queue_pairs.c',
  'mock/queues.c',
  'mock/requests.c',
  'mock/writes.c',
  nic_support,
  include_directories: project_headers,
  implicit_include_directories: false,
  dependencies: [threads, cc.find_library('dl', required: false)],
  gnu_symbol_visibility: 'hidden',
  soversion: '1',
)

on_nic = [ferry_internal, checks, declare_dependency(link_with: verbs_mock)]
with_fixture = {'link_whole': fixture_library, 'dependencies': [on_nic, harness], 'implicit_include_directories': false}

# Each entry: a program, and its set-ups as in test/conformance. The mock joins only threads of one process.
suites = {
  'topology': [executable('topology', 'topology.c', plain_main, dependencies: [ferry_internal, checks]), ['']],
  'selection': [executable('selection', 'selection.c', kwargs: with_fixture), ['verbs cpu threads']],
  'traffic': [executable('traffic', 'traffic.c', kwargs: with_fixture), ['verbs cpu threads']],
  'conformance': [
    conformance_program,
    [
      'verbs cpu threads',
      'verbs cpu threads VERBS_LINK=ib VERBS_ATOMICS=none VERBS_INLINE=0 VERBS_FAIL_POSTS=11 FERRY_IB_QUEUE_DEPTH=4',
      'verbs gpu threads',
      'verbs gpu threads TEST_DATA=plain',
    ],
  ],
}
if is_sanitized
  suites += {'conformance': [conformance_program, [suites['conformance'][1][1]]]}
endif
if has_cuda
  with_both = {'dependencies': [on_nic, mock_harness], 'implicit_include_directories': false}
  suites += {
    'mock ordering': [executable('ordering', 'ordering.c', plain_main, kwargs: with_both), ['']],
    'mock gpu memory': [
      executable('gpu_memory', 'gpu_memory.c', '../mock/signals.c', link_whole: fixture_on_mock, kwargs: with_both),
      ['verbs cpu threads TEST_DATA=plain'],
    ],
    'mock conformance': [
      conformance_on_mock,
      [
        'verbs cpu threads TEST_DATA=plain FERRY_STAGING_SIZE=256k',
        'verbs cpu threads TEST_DATA=plain FERRY_STAGING_SIZE=256k VERBS_DMABUF=1',
        'verbs cpu threads TEST_DATA=plain FERRY_STAGING_SIZE=256k VERBS_DMABUF=1 VERBS_ATOMICS=hca',
      ],
    ],
  }
endif

foreach name, entry : suites
  foreach setup : entry[1]
    suite_runs += {
      'name': 'nic @0@ @1@'.format(name, setup).strip(),
      'program': entry[0],
      'setup': setup,
      'mocks': [verbs_mock] + (name.startswith('mock') ? [mock_driver] : []),
    }
  endforeach
endforeach

test(
  'nic instructions',
  find_program('./count-instructions'),
  args: executable('full_fifo', 'full_fifo.c', kwargs: with_fixture),
  env: {'LD_LIBRARY_PATH': meson.current_build_dir()},
  protocol: 'tap',
  suite: 'counts',
  timeout: 600,
)

if not is_sanitized
  test('nic abi', python, args: ['-B', files('abi_test.py')], env: python_tests, protocol: 'tap', suite: 'abi')
endif
