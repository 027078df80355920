foreach name : ['environment', 'forks', 'limits', 'output', 'thread_locals']
  test(
    'process ' + name,
    executable('process-' + name, name + '.c', 'support.c', plain_main, dependencies: [startup_job, cc.find_library('m')]),
    protocol: 'tap',
    suite: 'startup',
    timeout: 600,
  )
endforeach

# It links no Ferry, so that nothing else keeps the library loaded.
test(
  'process unloading',
  executable('process-unloading', 'unloading.c', include_directories: public_headers, dependencies: cc.find_library('dl', required: false)),
  args: libferry.get_shared_lib(),
  protocol: 'tap',
  suite: 'startup',
)

# The trial differs with how Ferry is linked. A sanitizer's library cannot be preloaded into another program.
subdir('aborting')
foreach linking, library : is_sanitized ? {'static': ferry_internal} : {'static': ferry_internal, 'shared': ferry}
  test(
    'process trial_loads ' + linking,
    executable('process-trial_loads-' + linking, 'trial_loads.c', '../startup/job.c', plain_main, dependencies: [checks, library, threads]),
    env: aborting_libraries_path,
    depends: aborting_libraries,
    protocol: 'tap',
    suite: 'startup',
  )
endforeach
