# Every build defines these, so that clang-tidy sees them. Only one with clang and a sanitizer makes fuzzers of them.
has_fuzzers = is_sanitized and cc.get_id() == 'clang'

wrapped = ['connect', 'dlopen', 'getaddrinfo', 'posix_spawn', 'ferry_message_create', 'ferry_token_mac']
wrapping = []
foreach name : wrapped
  wrapping += '-Wl,--wrap=' + name
endforeach

with_fuzz_headers = {
  'include_directories': [public_headers, private_headers, project_headers],
  'implicit_include_directories': false,
}
fuzz_fixture = declare_dependency(
  link_with: [
    static_library(
      'fuzz-fixture',
      ['sandbox.c', 'fuzz.c', 'pair.c', 'mac.c'],
      dependencies: dependencies,
      build_by_default: false,
      kwargs: with_fuzz_headers,
    ),
    has_verbs_mock ? verbs_mock : [],
  ],
  link_args: wrapping,
  dependencies: dependencies,
)

# Each with its number of inputs in the short run.
fuzzers = {
  'am': 6000,
  'blobs': 400,
  'mutations': 100,
  'framing': 2000,
  'handshake': 600,
  'requests': 60,
  'settings': 1000,
  'tcp': 1000,
  'triggers': 600,
}

entry = static_library('fuzz-entry', 'entry.c', build_by_default: false, kwargs: with_fuzz_headers)
programs = []
if has_fuzzers
  # The collectives parse nothing, and are slow to compile.
  instrumented = static_library(
    'ferry-fuzzed',
    core_sources,
    c_args: ['-DFERRY_VERSION=""', '-fsanitize=fuzzer-no-link', '-fsanitize-coverage-ignorelist=' + meson.current_source_dir() / 'coverage_ignorelist.txt'],
    dependencies: dependencies,
    build_by_default: false,
    kwargs: with_fuzz_headers,
  )
endif
foreach name, runs : fuzzers
  target = static_library(
    'fuzz-' + name,
    name + '.c',
    dependencies: dependencies,
    build_by_default: false,
    kwargs: with_fuzz_headers,
  )
  arguments = [name]
  if has_fuzzers
    programs += executable(
      name,
      link_whole: [entry, target],
      link_with: [instrumented] + (name == 'am' and libfabric.found() ? [libfabric_mock] : []),
      link_args: '-fsanitize=fuzzer',
      dependencies: fuzz_fixture,
    )
    arguments += [programs[-1], runs.to_string()]
  endif
  test('fuzz ' + name, find_program('./run'), args: arguments, protocol: 'tap', suite: 'fuzz', timeout: 600)
endforeach
alias_target('fuzzers', entry, programs)

if not is_under_tsan
  test(
    'regressions',
    executable('regressions', 'regressions.c', plain_main, dependencies: [fuzz_fixture, checks, ferry_internal]),
    protocol: 'tap',
    suite: 'cpu',
    timeout: 600,
  )
endif
