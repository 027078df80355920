# They stay near the end, so that their compilers do not take the cores from the conformance cases, which spin.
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
