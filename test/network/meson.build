network_fixture = declare_dependency(
  link_whole: static_library('network-fixture', '../startup/job.c', '../startup/nodes.c', 'fixture.c', plain_main, dependencies: [checks, ferry_internal]),
  dependencies: [checks, ferry_internal],
)
libraries = (has_ucx_tests ? ['ucx'] : []) + (has_libfabric_tests ? ['libfabric'] : [])

foreach name, networks : {'loading': libraries, 'peers': is_under_tsan ? [] : ['tcp'] + libraries}
  program = executable(
    'network-' + name,
    name + '.c',
    link_args: name == 'loading' ? ['-Wl,--wrap=dlopen'] : [],
    dependencies: network_fixture,
  )
  foreach network : networks
    test(network + ' ' + name, program, env: {'TEST_NETWORK': network}, protocol: 'tap', suite: 'cpu', timeout: 600)
  endforeach
endforeach

if not is_under_tsan
  test('network defaults', executable('network-defaults', 'defaults.c', dependencies: network_fixture), protocol: 'tap', suite: 'cpu', timeout: 600)
endif
