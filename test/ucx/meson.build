foreach name : ['letters', 'loading', 'peers']
  test(
    'ucx ' + name,
    executable(
      'ucx-' + name,
      name + '.c',
      '../startup/job.c',
      '../startup/nodes.c',
      plain_main,
      link_args: name == 'loading' ? ['-Wl,--wrap=dlopen'] : [],
      dependencies: [checks, ferry_internal],
    ),
    protocol: 'tap',
    suite: 'cpu',
    timeout: 600,
  )
endforeach
