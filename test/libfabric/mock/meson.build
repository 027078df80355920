libfabric_mock = shared_library(
  'fabric',
  'memory.c',
  'objects.c',
  'providers.c',
  'transfers.c',
  nic_support,
  include_directories: project_headers,
  implicit_include_directories: false,
  dependencies: [threads, cc.find_library('dl', required: false), libfabric.partial_dependency(compile_args: true)],
  gnu_symbol_visibility: 'hidden',
  soversion: '1',
)
