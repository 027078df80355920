test(
  'chaos',
  executable('chaos', 'rank.c', 'rounds.c', plain_main, dependencies: startup_job),
  args: has_ucx_tests and not is_sanitized ? [] : ['one_node'],
  protocol: 'tap',
  suite: 'cpu',
  timeout: 600,
)
