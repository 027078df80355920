# In a folder of their own, so that no other test finds them.
aborting_libraries = []
foreach name, version : {'ucp': '0', 'fabric': '1', 'ibverbs': '1'}
  aborting_libraries += shared_library(name, 'library.c', soversion: version, override_options: 'b_sanitize=none')
endforeach
aborting_libraries_path = environment()
aborting_libraries_path.prepend('LD_LIBRARY_PATH', meson.current_build_dir())
