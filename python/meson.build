# The package is also put together in the build folder, so that PYTHONPATH=BUILD/python finds it.
find_headers = ['-c', 'import sysconfig; print(sysconfig.get_path("include"))']
python_headers = run_command(is_wheel ? wheel_python : python, find_headers, check: true).stdout().strip()
has_python_package = is_wheel or (not meson.is_cross_build() and import('fs').exists(python_headers / 'Python.h'))
if has_python_package
  subdir('ferry')
endif
