python.extension_module(
  '_native',
  files(
    'native/columns.c',
    'native/dlpack.c',
    'native/file.c',
    'native/handles.c',
    'native/marshal.c',
    'native/module.c',
    'native/torch_host.c',
    'native/writer.c',
  ),
  dependencies: [quaver_dep, threads, dependency('dl')],
  limited_api: '3.11',
  # Not install_rpath, which older versions of meson-python drop.
  link_args: '-Wl,-rpath,' + (host_machine.system() == 'darwin' ? '@loader_path' : '$ORIGIN'),
  subdir: 'quaver',
  install: true,
)

install_subdir(
  'quaver',
  install_dir: python.get_install_dir(),
  exclude_directories: [
    '__pycache__',
    '_ops/__pycache__',
    'cli/__pycache__',
    'compat/__pycache__',
    'compat/_optimizers/__pycache__',
    'compat/bitsandbytes/__pycache__',
    'compat/bitsandbytes/autograd/__pycache__',
    'compat/bitsandbytes/nn/__pycache__',
    'compat/bitsandbytes/optim/__pycache__',
    'hf/__pycache__',
    'torch/__pycache__',
    'torch/optim/__pycache__',
  ],
)
