examples = []
foreach name : ['custom_trigger', 'experts', 'halo', 'kv_cache', 'ping_pong']
  examples += executable(name + '_cpu', name + '.c', dependencies: ferry)
  if has_cuda
    examples += executable(name, compile_cuda.process(name + '.c'), dependencies: [ferry, cudart], link_language: 'c')
  endif
endforeach
if has_cuda
  examples += executable('exchange', compile_cuda.process('exchange.cu'), dependencies: [ferry, cudart], link_language: 'c')
endif
