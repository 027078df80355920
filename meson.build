project(
  'ferry',
  'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['c_std=c11', 'warning_level=2', 'debug=true', 'optimization=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla', '-Wconversion', '-Wno-psabi'),
  language: 'c',
)

threads = dependency('threads')
mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
has_verbs = get_option('verbs').allowed()
# Only their headers: the libraries are loaded at run time.
ucx = dependency('ucx', version: '>=1.13', required: get_option('ucx'), include_type: 'system')
libfabric = dependency('libfabric', version: '>=1.17', required: get_option('libfabric'), include_type: 'system')
python = find_program('python3')
public_headers = include_directories('include')

# A wheel has the folders of a prefix inside its package, wherever that is installed.
is_wheel = get_option('wheel')
if is_wheel
  wheel_python = import('python').find_installation(pure: false)
  # These are all that pip cannot bring.
  python_include = wheel_python.get_path('include')
  assert(import('fs').exists(python_include / 'Python.h'), 'the build needs the headers of Python, as in python3-dev')
  has_cpp = find_program('g++', 'c++', required: false).found()
  assert(has_cpp or get_option('cuda').disabled(), 'nvcc needs a C++ compiler, such as g++')
  package_folder = wheel_python.get_install_dir() / 'ferry'
  programs_folder = package_folder / 'bin'
  libraries_folder = package_folder / 'lib'
  headers_folder = package_folder / 'include'
  programs_rpath = '$ORIGIN/../lib'
else
  programs_folder = get_option('bindir')
  libraries_folder = get_option('libdir')
  headers_folder = get_option('includedir')
  # The first still holds when the prefix has moved, and the second whatever bindir is.
  programs_rpath = ':'.join(['$ORIGIN/..' / libraries_folder, get_option('prefix') / libraries_folder])
endif

# nvcc is run directly: Meson's own CUDA support has to know each toolkit release.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
has_cuda = nvcc.found()
if has_cuda
  cuda_root = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr().split('TOP=')[1].split('\n')[0]
  cuda_libraries = [cuda_root / 'lib64', cuda_root / 'lib']
  has_own_headers = import('fs').exists(cuda_root / 'include/cuda.h')
  cuda_headers = declare_dependency(compile_args: has_own_headers ? ['-isystem', cuda_root / 'include'] : [])
  cudart = declare_dependency(
    dependencies: [cuda_headers, cc.find_library('cudart_static', dirs: cuda_libraries), threads],
    link_args: ['-lstdc++', '-ldl', '-lrt'],
  )

  nvcc_arguments = [
    '-O3',
    '-lineinfo',
    '-Xcompiler=-fPIC,-Wall,-Wextra',
    '-I' + meson.current_source_dir() / 'include',
    '-I' + meson.current_source_dir(),
  ]
  # Machine code for each, and PTX that the driver compiles for anything newer.
  architectures = get_option('gpu_architectures')
  if architectures == ['auto']
    # 90 comes last, because sm_110 runs neither Blackwell's machine code nor the PTX of 120.
    architectures = ['80'] + (nvcc.version().version_compare('>=12.8') ? ['100', '120'] : []) + ['90']
  endif
  assert(architectures.length() > 0, 'the gpu_architectures option needs at least one, such as 90')
  foreach architecture : architectures
    code = architecture == architectures[-1] ? '[sm_@0@,compute_@0@]' : 'sm_@0@'
    nvcc_arguments += ('-gencode=arch=compute_@0@,code=' + code).format(architecture)
  endforeach
  if get_option('werror')
    nvcc_arguments += ['-Werror=all-warnings', '-Xcompiler=-Werror']
  endif
  compile_cuda = generator(
    nvcc,
    arguments: nvcc_arguments + ['@EXTRA_ARGS@', '-x', 'cu', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
    output: '@BASENAME@.gpu.o',
    depfile: '@BASENAME@.gpu.d',
  )
endif

subdir('src')
subdir('packaging')
# A parent project wants only the library.
if not meson.is_subproject()
  subdir('src/nccl')
  subdir('harness')
  subdir('tools')
  subdir('bench')
  subdir('python')
  if not is_wheel
    subdir('examples')
    if get_option('tests')
      subdir('test')
    endif
  endif
endif

summary(
  {
    'CUDA': has_cuda,
    'MPI': mpi.found(),
    'verbs': has_verbs,
    'UCX': ucx.found(),
    'libfabric': libfabric.found(),
    'MSCCL++ comparison': get_option('mscclpp') != '',
    'NVSHMEM comparison': get_option('nvshmem') != '',
  },
  bool_yn: true,
)
