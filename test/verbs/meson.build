verbs_double = shared_library(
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

on_nic = [ferry_internal, checks, declare_dependency(link_with: verbs_double)]
with_rig = {'link_whole': rig_library, 'dependencies': [on_nic, harness], 'implicit_include_directories': false}

# Each entry: a program, and its set-ups as in test/conformance. The double joins only threads of one process.
suites = {
  'topology': [executable('topology', 'topology.c', plain_main, dependencies: [ferry_internal, checks]), ['']],
  'choices': [executable('choices', 'selection.c', kwargs: with_rig), ['verbs cpu threads']],
  'traffic': [executable('traffic', 'traffic.c', kwargs: with_rig), ['verbs cpu threads']],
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
  with_both = {'dependencies': [on_nic, double_harness], 'implicit_include_directories': false}
  suites += {
    'double ordering': [executable('ordering', 'ordering.c', plain_main, kwargs: with_both), ['']],
    'double gpu memory': [
      executable('gpu_memory', 'gpu_memory.c', link_whole: rig_on_double, kwargs: with_both),
      ['verbs cpu threads TEST_DATA=plain'],
    ],
    'double conformance': [
      conformance_on_double,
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
    rig_runs += {
      'name': 'nic @0@ @1@'.format(name, setup).strip(),
      'program': entry[0],
      'setup': setup,
      'doubles': [verbs_double] + (name.startswith('double') ? [double_driver] : []),
    }
  endforeach
endforeach

test(
  'nic instructions',
  find_program('./count-instructions'),
  args: executable('full_fifo', 'full_fifo.c', kwargs: with_rig),
  env: {'LD_LIBRARY_PATH': meson.current_build_dir()},
  protocol: 'tap',
  suite: 'counts',
  timeout: 600,
)
