# What lets other builds find an installed Ferry.
install_subdir('../include/ferry', install_dir: headers_folder)
if is_wheel
  subdir_done()
endif

# Written out, since Meson would add the optional libraries, of which Ferry takes only the headers.
import('pkgconfig').generate(
  name: 'ferry',
  description: 'GPU communication through a host proxy',
  libraries: ['-L${libdir}', '-lferry'],
  libraries_private: ['-ldl', '-lm', '-pthread'],
)

# Not beside the library: Meson may choose lib64, where Debian's CMake does not look.
cmake_folder = get_option('datadir') / 'cmake/ferry'
foreach name : ['ferry-config.cmake', 'ferry-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'version': meson.project_version(),
      'cmakedir': get_option('prefix') / cmake_folder,
      'libdir': get_option('prefix') / libraries_folder,
      'includedir': get_option('prefix') / get_option('includedir'),
    },
    format: 'cmake@',
    install_dir: cmake_folder,
  )
endforeach
