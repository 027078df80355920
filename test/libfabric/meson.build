with_mock = [ferry_internal, checks, declare_dependency(link_with: libfabric_mock)]
providers = executable(
  'libfabric-providers',
  'selection.c',
  'failures.c',
  'hangs.c',
  implicit_include_directories: false,
  link_whole: fixture_library,
  dependencies: [with_mock, harness],
)

# Each entry: a program, and its set-ups as in test/conformance. The mock joins only threads of one process.
suites = {
  'providers': [providers, ['libfabric cpu threads']],
  'conformance': [conformance_program, ['libfabric cpu threads FABRIC_PROVIDERS=' + (is_sanitized ? 'efa-like' : 'cxi-like')]],
}
if has_cuda
  gpu_memory = executable(
    'libfabric-gpu-memory',
    'gpu_memory.c',
    implicit_include_directories: false,
    link_whole: fixture_on_mock,
    dependencies: [with_mock, mock_harness],
  )
  suites += {
    'mock gpu memory': [gpu_memory, ['libfabric cpu threads TEST_DATA=plain']],
    'mock conformance': [conformance_on_mock, ['libfabric cpu threads TEST_DATA=plain FERRY_STAGING_SIZE=256k']],
  }
endif

foreach name, entry : suites
  foreach setup : entry[1]
    suite_runs += {
      'name': 'ofi @0@ @1@'.format(name, setup),
      'program': entry[0],
      'setup': setup,
      'mocks': [libfabric_mock] + (name.startswith('mock') ? [mock_driver] : []),
    }
  endforeach
endforeach

if has_libfabric_tests
  test('libfabric peer_drop', executable('libfabric-peer-drop', 'peer_drop.c', plain_main, dependencies: startup_job), protocol: 'tap', suite: 'cpu')
endif

# A sanitizer's build has no CUDA, and the path to GPU memory must not disturb such a one.
if has_libfabric_tests and is_sanitized
  test(
    'libfabric layouts',
    conformance_program,
    args: ['libfabric', 'cpu', 'processes', 'a_strided_copy', 'more_parts', 'a_signal_is_ordered_after'],
    env: {'FI_PROVIDER': 'tcp'},
    protocol: 'tap',
    suite: 'cpu',
    timeout: 600,
  )
endif
