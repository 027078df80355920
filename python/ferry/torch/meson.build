torch_sources = files(
  '__init__.py',
  '_backend.py',
  '_connections.py',
  '_cpu.py',
  '_cuda.py',
  '_ending.py',
  '_group.py',
  '_messages.py',
  '_patches.py',
  '_queue.py',
  '_reductions.py',
  '_start.py',
  '_steps.py',
  '_tensors.py',
  '_work.py',
)

if is_wheel
  wheel_python.install_sources(torch_sources, subdir: 'ferry/torch')
endif
foreach source : torch_sources
  python_package += import('fs').copyfile(source)
endforeach
