# test/double builds these too.
conformance_rig = files('kernels.c', 'kinds.c', 'main.c', 'ranks.c', 'steps.c', 'unruly.c')
conformance_cases = files(
  'channels.c',
  'fifo.c',
  'handlers.c',
  'layouts.c',
  'model.c',
  'ordering.c',
  'regions.c',
  'semaphores.c',
  'words.c',
)

rig_library = static_library(
  'rig',
  conformance_rig,
  has_cuda ? compile_cuda.process('kernels.c') : [],
  dependencies: [ferry_internal, harness, checks],
)

# Each entry: the cases, and every transport, producer, kind of rank and FERRY_COPY that they run with.
suites = {
  'conformance': [
    conformance_cases,
    [
      'shm cpu processes',
      'shm cpu threads',
      'unruly cpu processes',
      'unruly cpu threads',
      'cuda_ipc gpu processes',
      'cuda_ipc gpu threads',
      'cuda_ipc gpu processes engine',
      'cuda_ipc cpu processes kernel',
      'shm gpu processes',
      'unruly gpu processes',
    ],
  ],
  'limits': [['limits.c'], ['shm cpu processes', 'cuda_ipc gpu processes']],
  'gpu': [['gpu.c'], ['cuda_ipc gpu processes', 'cuda_ipc gpu threads']],
}

nvrtc = has_cuda ? cc.find_library('nvrtc', dirs: cuda_libraries, required: false) : dependency('', required: false)
if nvrtc.found()
  suites += {'nvrtc': [['nvrtc.c'], ['shm cpu threads', 'cuda_ipc gpu threads']]}
endif

foreach name, entry : suites
  program = executable(
    name,
    entry[0],
    c_args: '-DINCLUDE_FOLDER="@0@"'.format(meson.project_source_root() / 'include'),
    link_whole: rig_library,
    dependencies: [ferry_internal, harness, checks, nvrtc],
  )
  foreach part : name == 'conformance' ? ['kernel-api', 'list-kernel'] : []
    test(
      'compute-sanitizer ' + part,
      find_program('./under-compute-sanitizer'),
      args: [program, part],
      protocol: 'tap',
      suite: 'compute-sanitizer',
      timeout: 1500,
    )
  endforeach
  foreach setup : entry[1]
    words = setup.split()
    variables = {'FERRY_COPY': words.get(3, 'auto')}
    if setup.contains('threads')
      # Each rank has streams of its own, and MPS gives a process only two queues for them.
      variables += {'CUDA_DEVICE_MAX_CONNECTIONS': '8'}
    endif
    test(
      name + ' ' + setup,
      program,
      args: [words[0], words[1], words[2]],
      env: variables,
      protocol: 'tap',
      suite: setup.contains('gpu') or setup.contains('cuda') ? 'gpu' : 'cpu',
      is_parallel: name != 'limits', # it reads how much of the GPU's memory is free
      timeout: 1500,
    )
  endforeach
endforeach
