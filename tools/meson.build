ferry_info = executable('ferry-info', 'info.c', dependencies: ferry, install: true, install_rpath: installed_libraries)

check_sources = files(
  'check.c',
  'check/death.c',
  'check/kernel.c',
  'check/pair.c',
  'check/report.c',
  'check/schedule.c',
  'check/script.c',
  'check/team.c',
  'check/team_kernel.c',
)

ferry_check = executable(
  'ferry-check',
  check_sources,
  has_cuda ? compile_cuda.process('check/kernel.c', 'check/team_kernel.c') : [],
  dependencies: [ferry, harness, harness_launcher],
  install: true,
  install_rpath: installed_libraries,
)

# One file that holds its modules.
ferry_plot = custom_target(
  output: 'ferry-plot',
  command: [python, '-m', 'zipapp', meson.current_source_dir() / 'plot', '-o', '@OUTPUT@', '-p', '/usr/bin/env python3'],
  depend_files: files('plot/__main__.py', 'plot/charts.py', 'plot/drawing.py', 'plot/records.py'),
  install: true,
  install_dir: get_option('bindir'),
)
