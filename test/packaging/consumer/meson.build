project('consumer', 'c')
executable('ping_pong', 'ping_pong.c', dependencies: dependency('ferry', version: '>=0.1'))
