package_sources = files(
  '__init__.py',
  '_arguments.py',
  '_buffer.py',
  '_channel.py',
  '_coll.py',
  '_communicator.py',
  '_cuda.py',
  '_errors.py',
  '_handle.py',
  '_library.py',
  '_native.pyi',
  '_port.py',
  '_programs.py',
  '_region.py',
  '_start.py',
  '_stream.py',
  '_team.py',
  '_tensor.py',
  '_worker.py',
  'py.typed',
)

python_native = shared_module(
  '_native',
  '../native/calls.c',
  '../native/memory.c',
  '../native/module.c',
  '../native/watchdog.c',
  c_args: ['-isystem', python_headers],
  dependencies: [ferry, dependency('threads')],
  gnu_symbol_visibility: 'hidden',
  name_prefix: '',
  name_suffix: 'abi3.so',
  install: is_wheel,
  install_dir: is_wheel ? package_folder : '',
  install_rpath: '$ORIGIN/lib',
)
if is_wheel
  wheel_python.install_sources(package_sources, subdir: 'ferry')
endif

python_package = [python_native]
foreach source : package_sources
  python_package += import('fs').copyfile(source)
endforeach
python_package += custom_target(
  output: 'include',
  command: ['ln', '-sfn', meson.project_source_root() / 'include', '@OUTPUT@'],
  build_by_default: true,
)
subdir('ep')
subdir('torch')
subdir('triton')
alias_target('python-package', python_package)
