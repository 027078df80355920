checks = declare_dependency(
  include_directories: [public_headers, project_headers],
  link_with: static_library('checks', 'support/check.c', 'support/forks.c', dependencies: threads, include_directories: [public_headers, project_headers]),
)
plain_main = files('support/main.c')
mock_support = files('support/violation.c')
nic_support = mock_support + files('support/nic.c')
python_tests = {'BUILD_FOLDER': meson.project_build_root(), 'PYTHONPATH': meson.current_source_dir() / 'tools'}

# A sanitizer's build takes only a few of the set-ups. TSan cannot see an order that goes through another process,
# nor follow UCX, which patches mmap().
is_sanitized = get_option('b_sanitize') != 'none'
is_under_tsan = get_option('b_sanitize').contains('thread')
has_ucx_tests = ucx.found() and not is_under_tsan
# The installed libfabric is not instrumented, so TSan gets only its mock.
has_libfabric_tests = libfabric.found() and not is_under_tsan
# The mock is built on rdma-core's own headers, and so checks the transport's declarations too.
has_verbs_mock = has_verbs and cc.has_header_symbol('infiniband/verbs.h', 'ibv_is_fork_initialized')
if has_verbs_mock
  dependencies += declare_dependency(compile_args: '-DTEST_HAS_VERBS_MOCK')
endif

# Priorities. A test that runs alone waits for all others to end, even if it then skips, so those go last.
first = 1
last = -1

# The folders list their runs of a fixture here, and the loop below makes tests of them. Each has a name, a program and a
# set-up as in test/conformance. It may have the cases to run, the mocks to load, and is_parallel.
suite_runs = []

subdir('conformance')
if has_cuda
  subdir('mock')
endif
if has_verbs_mock
  subdir('verbs')
endif
if libfabric.found()
  subdir('libfabric/mock')
endif
subdir('warps')
subdir('collective')
subdir('ep')
subdir('observe')
subdir('nccl')
subdir('startup')
subdir('cluster')
subdir('process')
if not is_under_tsan
  subdir('faults')
endif
subdir('endings')
subdir('network')
subdir('tcp')
if has_ucx_tests
  subdir('ucx')
endif
if libfabric.found()
  subdir('libfabric')
endif

foreach run : suite_runs
  arguments = []
  # MPS gives a process only two queues, and streams that share one hold each other up.
  variables = {'CUDA_DEVICE_MAX_CONNECTIONS': '8'}
  foreach word : run['setup'].split()
    if word.contains('=')
      variables += {word.split('=')[0]: word.split('=')[1]}
    else
      arguments += word
    endif
  endforeach
  suite = 'gpu' in arguments ? 'gpu' : 'cpu'
  variables = environment(variables)
  foreach mock : run.get('mocks', [])
    variables.prepend('LD_LIBRARY_PATH', import('fs').parent(mock.full_path()))
    suite = mock.name() == 'cuda' ? 'mock' : suite
  endforeach
  test(
    run['name'],
    run['program'],
    args: arguments + run.get('cases', []),
    env: variables,
    depends: run.get('mocks', []),
    protocol: 'tap',
    suite: suite,
    is_parallel: run.get('is_parallel', true),
    priority: run.get('is_parallel', true) ? 0 : last,
    timeout: 1500,
  )
endforeach

subdir('fuzz')
subdir('model')
if not is_under_tsan
  subdir('tools')
endif
if not is_sanitized
  subdir('abi')
  subdir('packaging')
  subdir('python')
endif
subdir('soft-roce')
