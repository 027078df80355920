test(
  'soft-roce',
  find_program('./run'),
  args: meson.project_build_root(),
  depends: [collectives, conformance_program, endings, ep_program, ferry_bench, ferry_check, ferry_info],
  protocol: 'tap',
  suite: 'soft-roce',
  is_parallel: false,
  timeout: 1500,
)
