# They stay near the end, since beside their compilers the conformance cases with a thousand threads take minutes.
foreach name : ['packaging', 'wheel']
  test(
    name,
    python,
    args: ['-B', files(name + '_test.py')],
    env: python_tests,
    depends: [ferry_bench, ferry_check],
    protocol: 'tap',
    suite: 'packaging',
    timeout: 2400,
  )
endforeach
