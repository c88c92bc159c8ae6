cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

harness = files(
  'fixtures/int8_layer.c',
  'fixtures/layer_output.c',
  'fixtures/sample_call.c',
  'fixtures/sizes.c',
  'harness/allocator.c',
  'harness/array.c',
  'harness/case.c',
  'harness/compare.c',
  'harness/placement.c',
  'harness/runner.c',
  'optimizer/books.c',
  'optimizer/check_step.c',
  'optimizer/parameter.c',
  'optimizer/reference.c',
  'reference/int8.c',
  'reference/layers.c',
)

# A file is a suite, named as the file is.
suites = files(
  'activation.c',
  'blockwise.c',
  'contexts.c',
  'cpu_blocking.c',
  'cpu_threads.c',
  'dense.c',
  'int8_backward.c',
  'int8_extremes.c',
  'int8_linear.c',
  'int8_outliers.c',
  'int8_primitives.c',
  'large.c',
  'layouts.c',
  'library.c',
  'memory.c',
  'mlp.c',
  'optimizer_lists.c',
  'optimizer_methods.c',
  'optimizer_rounding.c',
  'refusals.c',
  'repeatability.c',
  'tensors.c',
  'training.c',
  'user_cases.c',
)

quaver_tests = executable(
  'quaver_tests',
  harness + suites + cpu_quota_source,
  c_args: ['-D_GNU_SOURCE'],
  include_directories: include_directories('../cpu'),
  dependencies: [quaver_dep, cmocka, libm, threads, cc.find_library('dl', required: false)],
)
test('numerics', quaver_tests, timeout: 1800, verbose: true)
