# Adds to the library's sources.
sources += files(
  'by_p2p.c',
  'calls.c',
  'coll.c',
  'compare.c',
  'exchange.c',
  'failure.c',
  'fusion.c',
  'islands.c',
  'kernels.c',
  'layout.c',
  'inter_island.c',
  'names.c',
  'algorithms/on_cpu.c',
  'plan/check.c',
  'plan/hierarchical.c',
  'plan/mapped.c',
  'plan/on_host.c',
  'plan/one_shot_rails.c',
  'plan/placement.c',
  'plan/plan.c',
  'pins.c',
  'port_ops.c',
  'ordering.c',
  'through_host.c',
  'agree.c',
)

# Its loops need the vectoriser, and no fused multiply-add.
span_library = static_library(
  'spans',
  'algorithms/spans_cpu.c',
  c_args: ['-ffp-contract=off'],
  include_directories: [public_headers, private_headers],
  override_options: ['optimization=3'],
  pic: true,
)

if has_cuda
  # Only machine code for sm_100a has the fp8 forms of multimem.
  with_fp8 = '100' in architectures and '100a' not in architectures ? ['-gencode=arch=compute_100a,code=sm_100a'] : []
  # By default, ptxas compiles a copy of each out-of-line function into every kernel. The kernels of
  # kernels.cu share theirs, which must then fit the launch bounds.
  modules = {
    'collective': ['algorithms/kernels.cu', ['-Xptxas=--cloning=no', '-maxrregcount=128', with_fp8]],
    'sums': ['algorithms/sums.cu', []],
  }
  foreach name, module : modules
    fatbin = custom_target(
      input: module[0],
      output: name + '.fatbin',
      depfile: name + '.d',
      command: [
        nvcc,
        nvcc_arguments,
        module[1],
        ['-Xfatbin=-compress-all', '--threads=0', '-MD', '-MF', '@DEPFILE@', '-fatbin', '@INPUT@', '-o', '@OUTPUT@'],
      ],
    )
    sources += custom_target(
      input: fatbin,
      output: name + '_fatbin.c',
      command: [embed, '@INPUT@', 'ferry_@0@_fatbin'.format(name), '@OUTPUT@'],
    )
  endforeach
  port_ops_fatbin = custom_target(
    input: 'algorithms/port_ops.cu',
    output: 'port_ops.fatbin',
    depfile: 'port_ops.d',
    command: [nvcc, nvcc_arguments, '-Xfatbin=-compress-all', '-MD', '-MF', '@DEPFILE@', '-fatbin', '@INPUT@', '-o', '@OUTPUT@'],
  )
  sources += custom_target(
    input: port_ops_fatbin,
    output: 'port_ops_fatbin.c',
    command: [embed, '@INPUT@', 'ferry_port_ops_fatbin', '@OUTPUT@'],
  )
  dependencies += declare_dependency(compile_args: '-DFERRY_HAS_CUDA')
endif
