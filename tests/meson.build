cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

harness = files(
  'harness/allocator.c',
  'harness/array.c',
  'harness/case.c',
  'harness/compare.c',
  'harness/placement.c',
  'harness/runner.c',
)

# A file is a suite, named as the file is.
suites = files(
)

quaver_tests = executable(
  'quaver_tests',
  harness + suites,
  c_args: ['-D_GNU_SOURCE'],
  dependencies: [quaver_dep, cmocka, libm, threads, cc.find_library('dl', required: false)],
)
test('numerics', quaver_tests, timeout: 1800, verbose: true)
