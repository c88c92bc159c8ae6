cpu_sources = files(
  '../core/interface/backend/code_book.c',
  'backend.c',
  'ops/blockwise.c',
  'ops/optimizer.c',
  'ops/activate.c',
  'ops/attention.c',
  'ops/attention_backward.c',
  'ops/copy.c',
  'ops/cross_entropy.c',
  'ops/dense.c',
  'ops/embedding.c',
  'ops/epilogue.c',
  'ops/fourbit_codec.c',
  'ops/fourbit_linear.c',
  'ops/grouped_product.c',
  'ops/int8_linear.c',
  'ops/int8_primitives.c',
  'ops/layout.c',
  'ops/lora.c',
  'ops/outliers.c',
  'ops/product.c',
  'ops/product_plan.c',
  'ops/product_slices.c',
  'ops/requantize.c',
  'ops/rotate.c',
  'ops/routing.c',
  'ops/sampling.c',
  'ops/spans.c',
  'ops/tokens.c',
  'runtime/features.c',
  'runtime/parallel.c',
  for_wasm ? 'runtime/pool_wasm.c' : 'runtime/pool.c',
  'runtime/tiers.c',
)

# Built once for each vector instruction set; kernels/kernels.h lists them.
vector_families = files(
  'kernels/blockwise.c',
  'kernels/optimizer.c',
  'kernels/activation.c',
  'kernels/attention.c',
  'kernels/float_gemm.c',
  'kernels/fourbit.c',
  'kernels/quantize.c',
  'kernels/rotation.c',
  'kernels/rows.c',
  'kernels/tokens.c',
)

# Built for every tier.
tier_sources = files('kernels/int8_gemm.c', 'kernels/table.c')

cpu_include = [backend_include, include_directories('.')]
cpu_family = host_machine.cpu_family()
have_simde = not for_wasm and cc.has_header('simde/x86/sse4.1.h', required: get_option('simde'))
emulate_tiers = get_option('emulate_tiers')
assert(have_simde or not emulate_tiers, 'emulate_tiers needs SIMDe')

# A tier has `vectors` of its own, or takes its `base` tier's and improves the int8 product.
# `needs` are compiler flags, which an `emulated` tier does without.
tiers = {'scalar': {'vectors': ['-DQV_LANES=1'], 'needs': []}}
if have_simde
  tiers += {
    'simd128': {
      'vectors': ['-DQV_LANES=4', '-DQV_SIMD_128'],
      'needs': cpu_family == 'x86_64' ? ['-msse4.1'] : [],
    },
  }
endif
if for_wasm
  # Every engine that loads the module has SIMD128, so a scalar tier would only add bytes.
  tiers = {'simd128': {'vectors': ['-DQV_LANES=4', '-DQV_SIMD_WASM'], 'needs': []}}
elif cpu_family == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  tiers += {
    'avx2': {'vectors': ['-DQV_LANES=8', '-DQV_SIMD_AVX2'], 'needs': avx2},
    'avx_vnni': {
      'base': 'avx2',
      'int8': ['-DQV_INT8_VNNI'],
      'needs': avx2 + ['-mavxvnni'],
      'emulated': emulate_tiers,
    },
    'avx512': {
      'vectors': ['-DQV_LANES=16', '-DQV_SIMD_AVX512'],
      'needs': avx512,
      'emulated': emulate_tiers,
    },
    'avx512_vnni': {
      'base': 'avx512',
      'int8': ['-DQV_INT8_VNNI'],
      'needs': avx512 + ['-mavx512vnni'],
      'emulated': emulate_tiers,
    },
    'amx': {
      'base': 'avx512',
      'int8': ['-DQV_INT8_VNNI', '-DQV_INT8_AMX'],
      'needs': avx512 + ['-mavx512vnni', '-mamx-tile', '-mamx-int8'],
      'emulated': emulate_tiers,
    },
  }
elif cpu_family == 'aarch64'
  tiers += {
    'neon': {'vectors': ['-DQV_LANES=4', '-DQV_SIMD_NEON'], 'needs': []},
    'neon_dotprod': {
      'base': 'neon',
      'int8': ['-DQV_INT8_DOTPROD'],
      'needs': ['-march=armv8.2-a+dotprod'],
    },
    'neon_i8mm': {
      'base': 'neon',
      'int8': ['-DQV_INT8_DOTPROD', '-DQV_INT8_I8MM'],
      'needs': ['-march=armv8.2-a+dotprod+i8mm'],
    },
  }
endif

kernel_args = ['-fno-math-errno', '-fno-trapping-math']
if cpu_family == 'aarch64'
  # Scheduling before registers are assigned makes GCC spill the micro-kernels' sums.
  kernel_args += cc.get_supported_arguments('-fno-schedule-insns')
endif

# Instrumented for libFuzzer, the unrolled kernels take minutes to compile and steer it nowhere.
fuzzing = '-fsanitize=fuzzer-no-link' in get_option('c_args')
if fuzzing
  kernel_args += '-fno-sanitize=fuzzer-no-link'
endif

built_tiers = configuration_data({'QV_KERNELS_SIMD128': 'NULL'})
built_tiers.set10('QV_EMULATE_TIERS', emulate_tiers)
tier_libraries = []
foreach name, tier : tiers
  base = tier.get('base', name)
  flags = tier.get('emulated', false) ? avx2 + ['-DQV_EMULATED', '-Wno-psabi'] : tier['needs']
  supported = flags.length() == 0 or (not fuzzing and cc.has_multi_arguments(flags))
  built_tiers.set('QV_KERNELS_' + name.to_upper(), supported ? '&qv_cpu_kernels_' + name : 'NULL')
  if supported
    tier_libraries += static_library(
      'tier_' + name,
      tier_sources + (base == name ? vector_families : []),
      c_args: [
        flags,
        tiers[base]['vectors'],
        tier.get('int8', []),
        '-DQV_TIER=' + name,
        '-DQV_VECTOR_TIER=' + base,
        kernel_args,
      ],
      include_directories: cpu_include,
      gnu_symbol_visibility: 'hidden',
      pic: not for_wasm,
    )
  else
    message('This compiler cannot build the CPU tier ' + name)
  endif
endforeach
configure_file(output: 'built_tiers.h', configuration: built_tiers)

cpu_backend = static_library(
  'cpu_backend',
  cpu_sources,
  c_args: for_wasm ? '-Os' : [],
  link_whole: tier_libraries,
  link_with: system_calls,
  dependencies: [libm, threads],
  include_directories: cpu_include,
  gnu_symbol_visibility: 'hidden',
  pic: not for_wasm,
)
