# Adds to the library's sources.
sources += files('calls.c', 'ep.c', 'failure.c')

# Its sums must have the bits that a GPU gives, so it uses no fused multiply-add.
ep_cpu_library = static_library(
  'ep_cpu',
  'on_cpu.c',
  c_args: ['-ffp-contract=off', '-fno-strict-aliasing'],
  include_directories: [public_headers, private_headers],
  override_options: ['optimization=2'],
  pic: true,
)

if has_cuda
  ep_fatbin = custom_target(
    input: 'kernels.cu',
    output: 'ep.fatbin',
    depfile: 'ep.d',
    command: [nvcc, nvcc_arguments, '-Xfatbin=-compress-all', '-MD', '-MF', '@DEPFILE@', '-fatbin', '@INPUT@', '-o', '@OUTPUT@'],
  )
  sources += custom_target(
    input: ep_fatbin,
    output: 'ep_fatbin.c',
    command: [embed, '@INPUT@', 'ferry_ep_fatbin', '@OUTPUT@'],
  )
endif
