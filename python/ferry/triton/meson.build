# Triton refuses the bitcode of an LLVM that is newer than its own, and that of Triton 3.6 is a snapshot of 22.
clang = []
if is_wheel and run_command(wheel_python, '-c', 'import ziglang', check: false).returncode() == 0
  clang = [wheel_python, '-m', 'ziglang', 'clang']
else
  foreach name : ['clang', 'clang-21', 'clang-20', 'clang-19', 'clang-18', 'clang-17', 'clang-16', 'clang-15', 'clang-14']
    program = find_program(name, version: ['>=14', '<22'], native: true, required: false)
    if program.found()
      clang = [program]
      break
    endif
  endforeach
endif
has_bitcode = clang.length() > 0 and (has_cuda or not is_wheel)
assert(has_bitcode or not (is_wheel and has_cuda), 'a wheel with GPU support needs the ziglang package, or clang 14 to 21')

foreach capability : has_bitcode ? ['80', '90'] : []
  python_package += custom_target(
    input: 'calls.cu',
    output: 'sm_@0@.bc'.format(capability),
    depfile: 'sm_@0@.bc.d'.format(capability),
    command: [python, files('../../bitcode.py'), capability, '@INPUT@', '@OUTPUT@', clang, '-I', meson.project_source_root() / 'include']
    + (get_option('werror') ? ['-Werror'] : []),
    build_by_default: true,
    install: is_wheel,
    install_dir: is_wheel ? package_folder / 'triton' : '',
  )
endforeach

triton_sources = files('__init__.py', '_arguments.py', '_link.py', '_version.py')
if is_wheel
  wheel_python.install_sources(triton_sources, subdir: 'ferry/triton')
endif
foreach source : triton_sources
  python_package += import('fs').copyfile(source)
endforeach
