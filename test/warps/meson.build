warp_cases = static_library(
  'warp-cases',
  ['emulator.c', 'kernels.c', 'races.c', 'stress.c'],
  dependencies: [ferry_internal, harness, checks],
)

# The programs, with what nvcc gets for each besides.
programs = {'warps': []} + (has_cuda ? {'warps-fast-math': ['--use_fast_math']} : {})
foreach name, flags : programs
  program = executable(
    name,
    has_cuda ? compile_cuda.process('kernels.c', extra_args: flags) : [],
    link_whole: [warp_cases, fixture_library],
    dependencies: [ferry_internal, harness, checks],
  )
  if flags.length() == 0
    suite_runs += {'name': name + ' shm cpu threads', 'program': program, 'setup': 'shm cpu threads'}
  endif
  suite_runs += {
    'name': name + ' cuda_ipc gpu processes',
    'program': program,
    'setup': 'cuda_ipc gpu processes',
    'cases': ['divergent', 'each_signal'],
  }
endforeach
