foreach name : ['allreduce', 'bench', 'check', 'frameworks', 'library', 'multimem']
  test(
    name,
    find_program('python3'),
    args: ['-B', files(name + '_test.py')],
    env: {'BUILD_FOLDER': meson.project_build_root()},
    depends: [ferry_bench, ferry_check, ferry_info, libferry.get_shared_lib(), libferry.get_static_lib(), mpi_compare] + examples,
    protocol: 'tap',
    suite: 'tools',
    timeout: 900,
  )
endforeach

test(
  'check schedule',
  executable('schedule', 'schedule.c', '../../tools/check/schedule.c', plain_main, dependencies: [ferry, harness, checks]),
  protocol: 'tap',
  suite: 'tools',
)
