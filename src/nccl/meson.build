nccl_layer = static_library(
  'nccl-layer',
  [
    'arithmetic.c',
    'calls.c',
    'coll_config.c',
    'comm.c',
    'conf.c',
    'end.c',
    'estimate.c',
    'async_job.c',
    'group.c',
    'grow.c',
    'launch.c',
    'log.c',
    'alloc.c',
    'registration.c',
    'monitor.c',
    'one_sided.c',
    'result.c',
    'settings.c',
    'local_ranks.c',
    'start.c',
    'suspend.c',
    'topology.c',
    'unsupported.c',
    'window_pointers.c',
  ],
  c_args: '-fno-semantic-interposition',
  include_directories: [public_headers, private_headers],
  implicit_include_directories: false,
  pic: true,
)

# It links libferry.so, so that a process has one Ferry. With NCCL's soname it stands in for that library wherever it
# is asked for, and so it lies in a folder that ldconfig does not search.
nccl_folder = libraries_folder / 'ferry'
libferry_nccl = shared_library(
  'ferry-nccl',
  link_whole: nccl_layer,
  dependencies: ferry_private,
  link_args: [
    '-Wl,--version-script=' + meson.current_source_dir() / 'nccl.map',
    '-Wl,-soname,libnccl.so.2',
    '-Wl,-z,nodelete',
  ],
  link_depends: 'nccl.map',
  install: true,
  install_dir: nccl_folder,
  # The second serves a copy, or a link from another folder.
  install_rpath: is_wheel ? '$ORIGIN/..' : '$ORIGIN/..:' + get_option('prefix') / libraries_folder,
)
libnccl_link = custom_target(
  output: 'libnccl.so.2',
  command: ['ln', '-sf', 'libferry-nccl.so', '@OUTPUT@'],
  depends: libferry_nccl,
  build_by_default: true,
)
if not is_wheel
  install_symlink('libnccl.so.2', install_dir: nccl_folder, pointing_to: 'libferry-nccl.so')
endif
