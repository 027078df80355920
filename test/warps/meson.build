warp_cases = static_library(
  'warp-cases',
  ['emulator.c', 'host_reads.c', 'kernels.c', 'pooling.c', 'races.c', 'stress.c'],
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
  foreach setup : flags.length() == 0 ? ['shm cpu threads', 'shm cpu threads FERRY_PATH=proxy'] : []
    suite_runs += {'name': name + ' ' + setup, 'program': program, 'setup': setup}
  endforeach
  foreach setup : ['cuda_ipc gpu processes', 'cuda_ipc gpu processes FERRY_PATH=proxy']
    suite_runs += {'name': name + ' ' + setup, 'program': program, 'setup': setup, 'cases': ['divergent', 'each_signal']}
  endforeach
endforeach
