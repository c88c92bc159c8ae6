project(
  'quaver',
  'c',
  version: '0.1.0',
  meson_version: '>=1.1',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2'],
)

cc = meson.get_compiler('c')
version_define = '-DQV_VERSION="@0@"'.format(meson.project_version())
# Contraction would make results depend on the compiler; kernels ask for FMA where they want it.
add_project_arguments(version_define, '-ffp-contract=off', language: 'c')

libm = cc.find_library('m', required: false)
# WebAssembly's threads are the host's.
for_wasm = host_machine.system() == 'emscripten'
threads = for_wasm ? [] : dependency('threads')

# A wheel holds the libraries beside its extension; any other build installs them in libdir.
for_wheel = get_option('python')
if for_wheel
  python = import('python').find_installation(pure: false)
  library_dir = python.get_install_dir() / 'quaver'
else
  library_dir = get_option('libdir')
endif

public_include = include_directories('core/include')
# core/src is left out on purpose: a back end sees "backend/..." and the public headers only.
backend_include = [public_include, include_directories('core/interface')]

subdir('cpu') # defines cpu_backend, a static library
subdir('core') # defines libquaver and quaver_dep
subdir('cuda') # defines cuda_backend, a list of at most one shared object
if for_wheel
  subdir('bindings/python')
elif for_wasm
  subdir('bindings/js') # defines js_bridge_sources
  subdir('wasm') # defines wasm_link_args and wasm_variants
  subdir('tests')
else
  subdir('bindings/js')
  subdir('examples') # defines language_model_dep
  subdir('bench')
  subdir('tests')
endif
