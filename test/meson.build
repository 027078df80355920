checks = declare_dependency(
  include_directories: [public_headers, project_headers],
  link_with: static_library('checks', 'support/check.c', include_directories: [public_headers, project_headers]),
)
plain_main = files('support/main.c')
double_support = files('support/broken.c')
nic_support = double_support + files('support/nic.c')
python_tests = {'BUILD_FOLDER': meson.project_build_root(), 'PYTHONPATH': meson.current_source_dir() / 'tools'}

# A sanitizer's build takes only a few of the set-ups. TSan cannot see an order that goes through another process,
# nor follow UCX, which patches mmap().
is_sanitized = get_option('b_sanitize') != 'none'
is_under_tsan = get_option('b_sanitize').contains('thread')
has_ucx_tests = ucx.found() and not is_under_tsan
# The installed libfabric is not instrumented, so TSan gets only its double.
has_libfabric_tests = libfabric.found() and not is_under_tsan

subdir('conformance')
if has_cuda
  subdir('double')
endif
if has_verbs
  subdir('verbs')
endif
if libfabric.found()
  subdir('libfabric/double')
endif
subdir('collective')
subdir('observe')
subdir('nccl')
subdir('startup')
if not is_under_tsan
  subdir('faults')
endif
subdir('endings')
subdir('network')
if has_ucx_tests
  subdir('ucx')
endif
if libfabric.found()
  subdir('libfabric')
endif
subdir('fuzz')
subdir('model')
if not is_under_tsan
  subdir('tools')
endif
if not is_sanitized
  subdir('abi')
  subdir('packaging')
endif
subdir('soft-roce')
