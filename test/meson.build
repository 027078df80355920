checks = declare_dependency(
  include_directories: [public_headers, project_headers],
  link_with: static_library('checks', 'support/check.c', include_directories: [public_headers, project_headers]),
)
plain_main = files('support/main.c')

subdir('conformance')
if has_cuda
  subdir('double')
endif
if has_verbs
  subdir('verbs')
endif
subdir('startup')
subdir('model')
subdir('tools')
subdir('soft-roce')
