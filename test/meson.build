checks = declare_dependency(
  include_directories: [public_headers, project_headers],
  link_with: static_library('checks', 'support/check.c', include_directories: [public_headers, project_headers]),
)
plain_main = files('support/main.c')
double_support = files('support/violation.c')
nic_support = double_support + files('support/nic.c')
python_tests = {'BUILD_FOLDER': meson.project_build_root(), 'PYTHONPATH': meson.current_source_dir() / 'tools'}

# A sanitizer's build takes only a few of the set-ups. TSan cannot see an order that goes through another process,
# nor follow UCX, which patches mmap().
is_sanitized = get_option('b_sanitize') != 'none'
is_under_tsan = get_option('b_sanitize').contains('thread')
has_ucx_tests = ucx.found() and not is_under_tsan
# The installed libfabric is not instrumented, so TSan gets only its double.
has_libfabric_tests = libfabric.found() and not is_under_tsan

# The folders list their runs of a rig here, and the loop below makes tests of them. Each has a name, a program and a
# set-up as in test/conformance. It may have the cases to run, the doubles to load, and is_parallel.
rig_runs = []

subdir('conformance')
if has_cuda
  subdir('mock')
endif
if has_verbs
  subdir('verbs')
endif
if libfabric.found()
  subdir('libfabric/mock')
endif
subdir('warps')
subdir('collective')
subdir('observe')
subdir('nccl')
subdir('startup')
subdir('process')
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

foreach run : rig_runs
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
  foreach double : run.get('doubles', [])
    variables.prepend('LD_LIBRARY_PATH', import('fs').parent(double.full_path()))
    suite = double.name() == 'cuda' ? 'double' : suite
  endforeach
  test(
    run['name'],
    run['program'],
    args: arguments + run.get('cases', []),
    env: variables,
    depends: run.get('doubles', []),
    protocol: 'tap',
    suite: suite,
    is_parallel: run.get('is_parallel', true),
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
endif
subdir('soft-roce')
