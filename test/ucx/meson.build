foreach name : ['endings', 'am']
  test('ucx ' + name, executable('ucx-' + name, name + '.c', dependencies: network_fixture), protocol: 'tap', suite: 'cpu', timeout: 600)
endforeach
