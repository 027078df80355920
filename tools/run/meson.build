# Gathers what ferry-run holds.
run_folders = configure_file(
  input: 'folders.txt.in',
  output: 'folders.txt',
  configuration: {'programs': get_option('prefix') / programs_folder, 'nccl': get_option('prefix') / nccl_folder},
)
run_modules = []
foreach name : ['__main__.py', 'command.py', 'gpus.py', 'launchers.py', 'mps.py']
  run_modules += import('fs').copyfile(name)
endforeach
