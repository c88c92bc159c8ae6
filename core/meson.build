core_sources = files(
  'src/allocation.c',
  'src/blocks/block.c',
  'src/blocks/projection.c',
  'src/blocks/training.c',
  'src/context.c',
  for_wasm ? 'src/cuda_absent.c' : 'src/cuda_loader.c',
  'src/describe.c',
  'src/errors.c',
  'src/expect.c',
  'src/files/atomic_file.c',
  'src/files/builder.c',
  'src/files/dense_layer.c',
  'src/files/element_types.c',
  'src/files/fourbit_layer.c',
  'src/files/groups.c',
  'src/files/header.c',
  'src/files/int8_layer.c',
  'src/files/json.c',
  'src/files/listing.c',
  'src/files/name_list.c',
  'src/files/optimizer_entry.c',
  'src/files/overrides.c',
  'src/files/passed_metadata.c',
  'src/files/paths.c',
  'src/files/quant_state.c',
  'src/files/reader.c',
  'src/files/recognize.c',
  'src/files/saved_options.c',
  'src/files/source.c',
  'src/files/step_state.c',
  'src/files/ties.c',
  'src/files/writer.c',
  'src/graph.c',
  'src/models/config/config.c',
  'src/models/config/experts.c',
  'src/models/config/rope.c',
  'src/models/config/sentences.c',
  'src/models/config/settings.c',
  'src/models/layout.c',
  'src/models/loading/contents.c',
  'src/models/loading/folder.c',
  'src/models/loading/fourbit.c',
  'src/models/loading/loader.c',
  'src/models/loading/parameters.c',
  'src/models/loading/stream.c',
  'src/models/model.c',
  'src/models/passes.c',
  'src/models/running/batch.c',
  'src/models/running/cache.c',
  'src/models/running/generate.c',
  'src/models/running/inference.c',
  'src/models/running/outputs.c',
  'src/models/running/whole_jobs.c',
  'src/models/saving.c',
  'src/models/training/adapter.c',
  'src/models/training/adapter_files.c',
  'src/models/training/loss.c',
  'src/models/training/loss_pass.c',
  'src/models/training/merging.c',
  'src/models/training/peft_config.c',
  'src/op_table.c',
  'src/operation.c',
  'src/ops/activation.c',
  'src/ops/attention.c',
  'src/ops/blockwise.c',
  'src/ops/copy.c',
  'src/ops/cross_entropy.c',
  'src/ops/decoder_block.c',
  'src/ops/embedding.c',
  'src/ops/experts.c',
  'src/ops/experts_passes.c',
  'src/ops/head_loss.c',
  'src/ops/int8_layout.c',
  'src/ops/int8_primitives.c',
  'src/ops/layer.c',
  'src/ops/linear.c',
  'src/ops/lora.c',
  'src/ops/mlp.c',
  'src/ops/moments.c',
  'src/ops/norms.c',
  'src/ops/optimizer_options.c',
  'src/ops/optimizer_state.c',
  'src/ops/optimizer_step.c',
  'src/ops/sampling.c',
  'src/ops/weight_codec.c',
  'src/options.c',
  'src/overlap.c',
  'src/recording.c',
  'src/struct_table.c',
  'src/tensor.c',
  'src/weights/float.c',
  'src/weights/fourbit.c',
  'src/weights/int8.c',
  'src/weights/origin.c',
  'src/weights/parts.c',
  'src/weights/products.c',
  'src/weights/weight.c',
)

core_args = [
  '-D_GNU_SOURCE',
  # The op table relies on these two to match the headers.
  '-Werror=incompatible-pointer-types',
  cc.get_supported_arguments('-Werror=discarded-qualifiers'),
]
core_include = [backend_include, include_directories('src')]

if for_wasm
  libquaver = static_library(
    'quaver',
    core_sources,
    c_args: [core_args, '-Oz'],
    include_directories: core_include,
    link_with: [cpu_backend, system_calls],
    gnu_symbol_visibility: 'hidden',
  )
  quaver_dep = declare_dependency(link_with: libquaver, include_directories: public_include)
  subdir_done()
endif

# The soname stays libquaver.so.0 in every release that runs the programs of earlier ones. A wheel
# can't hold symbolic links, so its library has no version in its name.
library_version = for_wheel ? {} : {'version': meson.project_version(), 'soversion': '0'}

libquaver = build_target(
  'quaver',
  core_sources,
  target_type: for_wheel ? 'shared_library' : 'library', # which default_library decides
  c_args: [core_args, cc.get_supported_arguments('-fno-semantic-interposition')],
  # Calls among the public functions needn't go through the PLT.
  link_args: for_macos ? [] : cc.get_supported_link_arguments('-Wl,-Bsymbolic-functions'),
  include_directories: core_include,
  link_with: [cpu_backend, system_calls],
  dependencies: [libm, threads, libdl],
  gnu_symbol_visibility: 'hidden',
  install: true,
  install_dir: library_dir,
  kwargs: library_version,
)

quaver_dep = declare_dependency(link_with: libquaver, include_directories: public_include)
meson.override_dependency('quaver', quaver_dep)

if not for_wheel
  install_subdir('include/quaver', install_dir: get_option('includedir'))
  import('pkgconfig').generate(
    libquaver,
    description: '8-bit linear layers, fused dense layers and 8-bit optimizers',
  )
  subdir('cmake')
endif
