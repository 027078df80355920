ferry_info = executable(
  'ferry-info',
  'info.c',
  dependencies: ferry,
  install: true,
  install_dir: programs_folder,
  install_rpath: programs_rpath,
)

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
  install_dir: programs_folder,
  install_rpath: programs_rpath,
)

# Each is one file that holds its modules.
subdir('run')
ferry_run = custom_target(
  output: 'ferry-run',
  command: [python, '-m', 'zipapp', meson.current_build_dir() / 'run', '-o', '@OUTPUT@', '-p', '/usr/bin/env python3'],
  depends: run_modules,
  depend_files: run_folders,
  install: true,
  install_dir: programs_folder,
)
ferry_plot = custom_target(
  output: 'ferry-plot',
  command: [python, '-m', 'zipapp', meson.current_source_dir() / 'plot', '-o', '@OUTPUT@', '-p', '/usr/bin/env python3'],
  depend_files: files('plot/__main__.py', 'plot/charts.py', 'plot/drawing.py', 'plot/records.py'),
  install: true,
  install_dir: programs_folder,
)
