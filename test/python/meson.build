if not has_python_package
  subdir_done()
endif

package_tests = python_tests + {
  'PYTHONPATH': ':'.join([meson.project_build_root() / 'python', meson.current_source_dir(), python_tests['PYTHONPATH']]),
}

foreach name : ['data', 'endings', 'input', 'package', 'start', 'tensors', 'triton']
  test(
    'python ' + name,
    python,
    args: ['-B', files(name + '_test.py')],
    env: package_tests,
    depends: [python_package, ferry_info],
    protocol: 'tap',
    suite: 'python',
    timeout: 900,
  )
endforeach

if has_cuda
  foreach name : ['gpu', 'mock']
    test(
      'python ' + name,
      python,
      args: ['-B', files(name + '_test.py')],
      env: package_tests + (name == 'mock' ? {'LD_LIBRARY_PATH': mock_folder} : {}),
      depends: [python_package, ferry_info, mock_driver, mock_nvml],
      protocol: 'tap',
      suite: name,
      timeout: 900,
    )
  endforeach
endif

foreach version : ['newest', 'oldest']
  test(
    'python torch ' + version,
    python,
    args: ['-B', files('torch_test.py'), version],
    env: package_tests,
    depends: [python_package, ferry_info],
    protocol: 'tap',
    suite: 'python',
    timeout: 1800,
  )
endforeach
