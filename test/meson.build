checks = declare_dependency(
  include_directories: [public_headers, project_headers],
  link_with: static_library('checks', 'support/check.c', include_directories: [public_headers, project_headers]),
)
plain_main = files('support/main.c')

# UCX patches mmap() and synchronises its threads in ways that TSan cannot follow.
has_ucx_tests = ucx.found() and not get_option('b_sanitize').contains('thread')

subdir('conformance')
if has_cuda
  subdir('double')
endif
if has_verbs
  subdir('verbs')
endif
subdir('startup')
if has_ucx_tests
  subdir('ucx')
endif
subdir('model')
subdir('tools')
subdir('soft-roce')
