project_headers = include_directories('..')

# All of the harness that needs no CUDA runtime.
harness_sources = files('launch.c', 'memory.c') + (has_cuda ? files('driver.c') : [])

harness_arguments = has_cuda ? ['-DHARNESS_HAS_CUDA'] : []
harness_dependencies = has_cuda ? [threads, cudart] : [threads]
harness = declare_dependency(
  include_directories: [public_headers, project_headers],
  compile_args: harness_arguments,
  dependencies: harness_dependencies,
  link_with: static_library(
    'harness',
    [harness_sources, 'stream.c', has_cuda ? 'gpu.c' : 'no_gpu.c'],
    c_args: harness_arguments,
    include_directories: [public_headers, project_headers],
    implicit_include_directories: false,
    dependencies: harness_dependencies,
  ),
)

# Apart from the rest, so that the tests do not link MPI.
harness_launcher = declare_dependency(
  dependencies: mpi,
  link_with: static_library(
    'launcher',
    'launcher.c',
    c_args: mpi.found() ? ['-DHARNESS_HAS_MPI'] : [],
    include_directories: [public_headers, project_headers],
    implicit_include_directories: false,
    dependencies: mpi,
  ),
)
