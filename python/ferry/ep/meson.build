ep_python_sources = files('__init__.py', '__main__.py', '_buffer.py', '_context.py', '_streams.py')

if is_wheel
  wheel_python.install_sources(ep_python_sources, subdir: 'ferry/ep')
endif
foreach source : ep_python_sources
  python_package += import('fs').copyfile(source)
endforeach
subdir('drop_in')
