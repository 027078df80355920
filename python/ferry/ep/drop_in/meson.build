if is_wheel
  wheel_python.install_sources('deep_ep.py', subdir: 'ferry/ep/drop_in')
endif
python_package += import('fs').copyfile('deep_ep.py')
