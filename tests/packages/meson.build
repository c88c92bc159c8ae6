# The tests compile these themselves. As targets, they are linted.
executable('main_job', 'main_job.c', dependencies: quaver_dep, build_by_default: false)
shared_module(
  'open_cublaslt',
  'open_cublaslt.c',
  include_directories: backend_include,
  build_by_default: false,
)
shared_module('stand_in_cublaslt', 'stand_in_cublaslt.c', build_by_default: false)
