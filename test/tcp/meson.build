# The ranks of traffic.c are processes.
foreach name : is_under_tsan ? ['port'] : ['port', 'traffic']
  test('tcp ' + name, executable('tcp-' + name, name + '.c', dependencies: network_fixture), protocol: 'tap', suite: 'cpu', timeout: 600)
endforeach
