cuda_backend = []
if not nvcc.found()
  summary('CUDA back end', get_option('cuda').disabled() ? 'disabled' : 'not built: no nvcc on PATH')
  subdir_done()
endif

# The nvcc on PATH may be a wrapper or a link, so ask it where its toolkit is.
nvcc_plan = run_command(nvcc, '--dryrun', '-c', 'probe.cu', check: true).stderr()
toolkit_include = nvcc_plan.split('INCLUDES="-I')[1].split('"')[0]
toolkit = toolkit_include / '..'
cudart = cc.find_library('cudart_static', dirs: [toolkit / 'lib', toolkit / 'lib64'], static: true)

# Drivers before CUDA 12.4 can't unpack the denser compression.
is_cuda_12 = run_command(nvcc, '--version', check: true).stdout().contains('release 12.')

nvcc_arguments = [
  '-std=c++17',
  '-O3',
  is_cuda_12 ? '-Xfatbin=-compress-all' : '--compress-mode=size',
  '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics',
  '-I' + meson.current_source_dir(),
  '-I' + meson.project_source_root() / 'core/include',
  '-I' + meson.project_source_root() / 'core/interface',
]
foreach target : gpu_targets
  nvcc_arguments += '-gencode=arch=compute_@0@,code=@1@'.format(target.split('_')[1], target)
endforeach

# Meson puts ccache, if there is one, in front of the C compiler.
launcher = cc.cmd_array()[0].endswith('ccache') ? [cc.cmd_array()[0]] : []

kernel_names = [
  'blocks/blockwise',
  'copy',
  'dense/activate',
  'dense/activate_backward',
  'dense/plain_gemm',
  'experts/few_rows',
  'experts/hopper_product',
  'experts/integer_product',
  'experts/mma_product',
  'experts/outliers',
  'experts/plain',
  'experts/routing',
  'fourbit/decode',
  'fourbit/encode',
  'fourbit/few_rows',
  'fourbit/hopper',
  'fourbit/plain',
  'fourbit/wide',
  'hopper/attention',
  'hopper/attention_backward',
  'hopper/dense',
  'hopper/int8_product',
  'hopper/weight_only',
  'int8/dequantize',
  'int8/few_rows',
  'int8/outlier_weight_gradient',
  'int8/outliers',
  'int8/quantize_columns',
  'int8/quantize_rows',
  'int8/requantize',
  'int8/small_batch',
  'int8/transform',
  'lora/expand',
  'lora/expand_few',
  'lora/gradients',
  'lora/matrices',
  'lora/shrink',
  'mma/attention_backward',
  'mma/int8_product',
  'mma/integer_gemm',
  'mma/narrow_rows',
  'mma/narrowed_gemm',
  'mma/weight_only',
  'optimizer/prepare',
  'optimizer/update',
  'probe',
  'rotated/few_rows',
  'rotated/quantize',
  'rotated/transpose',
  'rotated/turn',
  'tokens/advance',
  'tokens/cross_entropy',
  'tokens/embedding',
  'transformer/attention_backward',
  'transformer/norm_backward',
  'transformer/prompt',
  'transformer/rope',
  'transformer/rows',
  'transformer/sample',
  'transformer/step',
]
kernel_objects = []
foreach name : kernel_names
  kernel_objects += custom_target(
    input: 'kernels' / name + '.cu',
    output: name.underscorify() + '.o',
    depfile: name.underscorify() + '.d',
    command: launcher + [nvcc, nvcc_arguments]
    + ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

cuda_backend = [
  shared_library(
    'quaver_cuda',
    'backend.c',
    'gemm/cublaslt.c',
    'gemm/gemm.c',
    'ops/advance.c',
    'ops/blockwise.c',
    'ops/cross_entropy.c',
    'ops/dense.c',
    'ops/embedding.c',
    'ops/foreign_weight.c',
    'ops/fourbit_codec.c',
    'ops/fourbit_linear.c',
    'ops/grouped_product.c',
    'ops/int8_backward.c',
    'ops/int8_linear.c',
    'ops/int8_primitives.c',
    'ops/int8_product.c',
    'ops/layer_output.c',
    'ops/lora.c',
    'ops/mma_products.c',
    'ops/offload.c',
    'ops/optimizer.c',
    'ops/rotated.c',
    'ops/routing.c',
    'ops/step_plan.c',
    'ops/transformer.c',
    'plans/fourbit_plan.c',
    'plans/generations.c',
    'plans/hopper_plan.c',
    'plans/mma_plan.c',
    'runtime/books.c',
    'runtime/device.c',
    'runtime/graphs.c',
    'runtime/side_streams.c',
    '../core/interface/backend/code_book.c',
    kernel_objects,
    include_directories: backend_include,
    c_args: ['-isystem', toolkit_include],
    dependencies: [cudart, libm, threads, dependency('dl'), cc.find_library('rt', required: false)],
    link_args: ['-Wl,--exclude-libs,ALL'],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: library_dir,
  ),
]
summary('CUDA back end', ' '.join(gpu_targets))
