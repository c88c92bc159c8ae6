cmocka = dependency('cmocka', required: get_option('tests'))
if not cmocka.found()
  subdir_done()
endif

harness = files(
  'fixtures/draw.c',
  'fixtures/int8_layer.c',
  'fixtures/layer_output.c',
  'fixtures/sample_call.c',
  'fixtures/saved_file.c',
  'fixtures/signatures.c',
  'fixtures/sizes.c',
  'fixtures/tiny_model.c',
  'fixtures/tiny_training.c',
  'harness/allocator.c',
  'harness/array.c',
  'harness/case.c',
  'harness/compare.c',
  'harness/heap.c',
  'harness/placement.c',
  'harness/property.c',
  'harness/runner.c',
  'optimizer/books.c',
  'optimizer/check_step.c',
  'optimizer/parameter.c',
  'optimizer/reference.c',
  'reference/attention.c',
  'reference/estimate.c',
  'reference/experts.c',
  'reference/fourbit.c',
  'reference/int8.c',
  'reference/layers.c',
  'reference/models.c',
  'reference/rotated.c',
  'reference/slopes.c',
)

# A file is a suite, named as the file is.
suites = files(
  'cpu/cpu_blocking.c',
  'cpu/cpu_threads.c',
  'files/file_errors.c',
  'files/file_metadata.c',
  'files/file_models.c',
  'files/file_paths.c',
  'files/files.c',
  'files/fourbit_files.c',
  'internal/formats.c',
  'layers/activation.c',
  'layers/dense.c',
  'layers/experts.c',
  'layers/fourbit_linear.c',
  'layers/int8_backward.c',
  'layers/int8_extremes.c',
  'layers/int8_linear.c',
  'layers/int8_outliers.c',
  'layers/layer_properties.c',
  'layers/mlp.c',
  'layers/rotated_linear.c',
  'layers/shared_layer.c',
  'layers/training.c',
  'library/contexts.c',
  'library/graphs.c',
  'library/describing.c',
  'library/large.c',
  'library/library.c',
  'library/memory.c',
  'library/out_of_memory.c',
  'library/refusals.c',
  'library/repeatability.c',
  'library/soak.c',
  'library/tensors.c',
  'library/user_cases.c',
  'models/model_adapters.c',
  'models/model_generation.c',
  'models/model_loading.c',
  'models/model_passes.c',
  'models/model_training.c',
  'optimizer/optimizer_codes.c',
  'optimizer/optimizer_lists.c',
  'optimizer/optimizer_methods.c',
  'optimizer/optimizer_rounding.c',
  'optimizer/optimizer_shards.c',
  'optimizer/optimizer_state.c',
  'quantizing/blockwise.c',
  'quantizing/fourbit_weights.c',
  'quantizing/int8_primitives.c',
  'quantizing/int8_requantize.c',
  'quantizing/layouts.c',
  'quantizing/weights.c',
  'training/decoder_block.c',
  'training/gradients.c',
  'training/lora.c',
  'transformer/attention.c',
  'transformer/norms.c',
  'transformer/rope.c',
  'transformer/sampling.c',
)

if for_wasm
  wasm_suite = static_library(
    'suite',
    harness + suites,
    c_args: ['-D_GNU_SOURCE', '-O1'],
    include_directories: [core_include, include_directories('../cpu')],
    dependencies: [quaver_dep, cmocka],
  )
  suite_args = ['-sEXIT_RUNTIME', '-sINITIAL_MEMORY=4MB'] # its static data outgrows a module's
  lend_threads = files('wasm/lend_threads.cjs')
  pool_args = [
    '--pre-js=' + meson.current_source_dir() / 'wasm/lend_threads.cjs',
    '-sEXPORTED_FUNCTIONS=_main,_malloc,_qv_wasm_serve,_qv_wasm_count_threads',
  ]
  foreach suffix, variant_args : wasm_variants
    program = executable(
      'quaver_tests' + suffix,
      name_suffix: 'cjs',
      link_whole: wasm_suite,
      link_args: [wasm_link_args, variant_args, suite_args, suffix == '' ? [] : pool_args],
      link_depends: lend_threads,
      dependencies: [quaver_dep, cmocka],
    )
    test('numerics' + suffix, program, timeout: 1800, verbose: true)
  endforeach
  subdir_done()
endif

quaver_tests = executable(
  'quaver_tests',
  harness + suites + cpu_quota_source,
  c_args: ['-D_GNU_SOURCE'],
  include_directories: [core_include, include_directories('../cpu')],
  dependencies: [quaver_dep, cmocka, libm, threads, cc.find_library('dl', required: false)],
)
test('numerics', quaver_tests, timeout: 1800, verbose: true)

# It reaches inside the library, so it links the objects and not the shared library.
runner_tests = executable(
  'runner_tests',
  'internal/runner.c',
  objects: libquaver.extract_all_objects(recursive: false),
  include_directories: core_include,
  link_with: [cpu_backend, system_calls],
  dependencies: [cmocka, libm, threads, dependency('dl')],
)
test('runner', runner_tests)

executable('interchange_leg', 'interchange/leg.c', dependencies: quaver_dep, build_by_default: false)

# Only scripts/fuzz builds these, but every build lists them, so that the linter sees them.
fuzzers = {
  'file': files('fuzz/file.c'),
  'model': files('fuzz/model.c'),
  'arguments': files('fixtures/signatures.c', 'fuzz/arguments.c', 'fuzz/input.c', 'fuzz/tensors.c'),
}
foreach name, sources : fuzzers
  executable(
    'fuzz_' + name,
    sources,
    # Only the library's coverage steers the fuzzer.
    c_args: ['-D_GNU_SOURCE', cc.get_supported_arguments('-fno-sanitize=fuzzer-no-link')],
    link_args: '-fsanitize=fuzzer',
    dependencies: [quaver_dep, libm],
    build_by_default: false,
  )
endforeach
executable('fuzz_seeds', 'fuzz/seeds.c', dependencies: quaver_dep, build_by_default: false)
