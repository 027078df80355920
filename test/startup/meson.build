startup_job = declare_dependency(
  link_whole: static_library('startup-job', 'job.c', 'added_peer.c', 'nodes.c', dependencies: [checks, ferry, threads]),
  dependencies: [checks, ferry, threads],
)

# What real_launchers.c has the launchers run.
rank_programs = [executable('startup-rank', 'rank.c', dependencies: [checks, ferry])]
rank_paths = {'RANK_PROGRAM': rank_programs[0].full_path()}
if mpi.found()
  rank_programs += executable('startup-rank-mpi', 'rank.c', c_args: '-DSTART_FROM_MPI', dependencies: [checks, ferry, mpi])
  rank_paths += {'RANK_PROGRAM_MPI': rank_programs[1].full_path()}
endif

foreach name : [
  'addresses',
  'arguments',
  'interference',
  'endings',
  'footprint',
  'grows',
  'added_peers',
  'added_peer_endings',
  'key_file',
  'late_opens',
  'launchers',
  'messages',
  'multimap',
  'real_launchers',
  'broadcast_tree',
  'resolver',
  'settings',
  'siphash',
  'splits',
  'topology',
  'start_methods',
]
  test(
    name,
    executable('startup-' + name, name + '.c', plain_main, dependencies: name in ['multimap', 'siphash'] ? [checks, ferry_internal] : startup_job),
    env: rank_paths,
    depends: rank_programs,
    protocol: 'tap',
    suite: 'startup',
    is_parallel: name != 'footprint', # it measures idle use
    priority: name == 'footprint' ? last : 0,
    timeout: 600,
  )
endforeach

# These stop or end a rank at a chosen send.
foreach name : ['agreement', 'retries']
  test(
    name,
    executable('startup-' + name, name + '.c', 'send_hook.c', plain_main, dependencies: startup_job),
    protocol: 'tap',
    suite: 'startup',
    timeout: 600,
  )
endforeach

# These act as a client or a peer themselves, so they use the library's internals.
foreach name : ['limits', 'secrets', 'unauthenticated']
  test(
    name,
    executable('startup-' + name, name + '.c', 'job.c', 'added_peer.c', plain_main, dependencies: [checks, ferry_internal]),
    protocol: 'tap',
    suite: 'startup',
    timeout: 600,
  )
endforeach

test(
  'thread_pool',
  executable(
    'startup-thread_pool',
    ['thread_pool.c', 'job.c', 'added_peer.c', plain_main],
    link_args: '-Wl,--wrap=pthread_create',
    dependencies: [checks, ferry_internal],
  ),
  protocol: 'tap',
  suite: 'startup',
)
