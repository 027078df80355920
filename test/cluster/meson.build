# The launchers and MPI libraries are not built with sanitizers.
if get_option('b_sanitize') == 'none'
  cluster_rank = executable('cluster-rank', 'rank.c', dependencies: [checks, ferry, cc.find_library('dl', required: false)])
  test(
    'cluster',
    python,
    args: ['-B', files('cluster_test.py')],
    env: python_tests,
    depends: cluster_rank,
    protocol: 'tap',
    suite: 'cluster',
    timeout: 900,
  )
endif
