test(
  'chaos',
  executable('chaos', 'rank.c', 'rounds.c', plain_main, dependencies: [startup_job, harness]),
  args: ['one_node', 'over_tcp'] + (has_ucx_tests and not is_sanitized ? ['over_ucx'] : [])
  + (has_libfabric_tests and not is_sanitized ? ['over_libfabric'] : []),
  protocol: 'tap',
  suite: 'cpu',
  timeout: 600,
)
