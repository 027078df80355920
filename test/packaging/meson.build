foreach name : ['packaging', 'wheel']
  test(
    name,
    python,
    args: ['-B', files(name + '_test.py')],
    env: python_tests,
    depends: [ferry_bench, ferry_check],
    protocol: 'tap',
    suite: 'packaging',
    priority: first,
    timeout: 2400,
  )
endforeach
