# The extension must get the libquaver beside it, even where LD_LIBRARY_PATH leads to another. That
# takes an RPATH, which installing would turn into a RUNPATH if Meson did the linking. The second
# folder is for editable installs, which run from the build tree.
own_folder = for_macos ? '@loader_path' : '$ORIGIN'
link_own_library = [
  libquaver.full_path(),
  for_macos ? [] : '-Wl,--disable-new-dtags',
  '-Wl,-rpath,' + own_folder,
  '-Wl,-rpath,' + own_folder / '../../core',
]

python.extension_module(
  '_native',
  files(
    'native/adapter.c',
    'native/columns.c',
    'native/dlpack.c',
    'native/errors.c',
    'native/file.c',
    'native/fingerprint.c',
    'native/formats.c',
    'native/frame.c',
    'native/graph.c',
    'native/handles.c',
    'native/marshal.c',
    'native/model.c',
    'native/module.c',
    'native/ops.c',
    'native/optimizer_state.c',
    'native/structs.c',
    'native/torch_host.c',
    'native/torch_threads.c',
    'native/writer.c',
  ),
  include_directories: public_include,
  dependencies: [threads, dependency('dl')],
  limited_api: '3.11',
  link_args: link_own_library,
  link_depends: libquaver,
  subdir: 'quaver',
  install: true,
)

bytecode_folders = run_command(
  python,
  '-c', 'import glob, sys; print(*glob.glob("**/__pycache__", root_dir=sys.argv[1], recursive=True))',
  meson.current_source_dir() / 'quaver',
  check: true,
).stdout().split()
install_subdir('quaver', install_dir: python.get_install_dir(), exclude_directories: bytecode_folders)
