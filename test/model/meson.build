foreach model : ['ring', 'gate', 'claim']
  test(model, find_program('./run'), args: model, protocol: 'tap', suite: 'model', timeout: 600)
endforeach
