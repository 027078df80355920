test('packaging', python, args: ['-B', files('packaging_test.py')], env: python_tests, protocol: 'tap', suite: 'packaging', timeout: 900)
