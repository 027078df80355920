ferry_info = executable('ferry-info', 'info.c', dependencies: [ferry, numa], install: true)

ferry_check = executable(
  'ferry-check',
  'check.c',
  'check/kernel.c',
  'check/pair.c',
  'check/report.c',
  'check/schedule.c',
  'check/script.c',
  'check/team.c',
  'check/team_kernel.c',
  has_cuda ? compile_cuda.process('check/kernel.c', 'check/team_kernel.c') : [],
  dependencies: [ferry, harness, harness_launch],
  install: true,
)
