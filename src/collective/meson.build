# Adds to the library's sources.
sources += files(
  'by_p2p.c',
  'calls.c',
  'coll.c',
  'compare.c',
  'exchange.c',
  'failure.c',
  'islands.c',
  'layout.c',
  'inter_island.c',
  'names.c',
  'algorithms/on_cpu.c',
  'plan.c',
  'pins.c',
  'port_ops.c',
  'ordering.c',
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
  # Only machine code for Blackwell itself has the fp8 forms of multimem.
  collective_fatbin = custom_target(
    input: 'algorithms/kernels.cu',
    output: 'collective.fatbin',
    depfile: 'collective.d',
    command: [
      nvcc,
      nvcc_arguments,
      nvcc.version().version_compare('>=12.8') ? ['-gencode=arch=compute_100a,code=sm_100a'] : [],
      ['-Xfatbin=-compress-all', '--threads=0', '-MD', '-MF', '@DEPFILE@', '-fatbin', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
  sources += custom_target(
    input: collective_fatbin,
    output: 'collective_fatbin.c',
    command: [embed, '@INPUT@', 'ferry_collective_fatbin', '@OUTPUT@'],
  )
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
