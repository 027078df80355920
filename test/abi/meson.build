test('layouts', executable('layouts', 'growth.c', 'triggers.c', plain_main, dependencies: [ferry, checks]), protocol: 'tap', suite: 'abi')
test(
  'abi',
  python,
  args: ['-B', files('abi_test.py')],
  env: python_tests,
  depends: libferry.get_shared_lib(),
  protocol: 'tap',
  suite: 'abi',
  timeout: 300,
)
