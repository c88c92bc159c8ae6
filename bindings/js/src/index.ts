/** Quaver: 8-bit and 4-bit models, layers and fine-tuning, in Node and browsers. */
export { init } from "./runtime/init.js";
export { Tensor } from "./tensors/tensor.js";
export { Int8Weight } from "./tensors/int8-weight.js";
export { FusedDense, Int8Linear } from "./layers/linear.js";
export { FusedMLP, Int8MLP } from "./layers/mlp.js";
export { Optimizer } from "./optimizer/optimizer.js";
export { Model } from "./models/model.js";
export { ModelOptimizer } from "./models/training/model-optimizer.js";
export { QuaverFile } from "./files/file.js";
export {
  ArgumentError,
  BusyError,
  CudaError,
  DeviceError,
  DisposedError,
  DTypeError,
  EngineError,
  FileError,
  FormatError,
  LoadError,
  OutOfMemoryError,
  QuaverError,
  ShapeError,
  SizeOverflowError,
  UnavailableError,
} from "./common/errors.js";

export type { Data } from "./common/arrays.js";
export type { WasmOptions } from "./engine/wasm-sources.js";
export type { InitOptions } from "./runtime/init-options.js";
export type { BackwardOptions, BiasGradients, Gradients, Layer, Pass } from "./layers/layer.js";
export type {
  Activation,
  Backward,
  Book,
  Device,
  DType,
  FloatDType,
  Format,
  Layout,
  Mode,
  TypedArray,
} from "./common/names.js";
export type {
  AttentionOptions,
  BiasGradientOptions,
  Blockwise,
  BlockwiseOptions,
  BorrowOptions,
  CrossEntropyOptions,
  DenseOptions,
  DoubleQuantized,
  ExpertsGradients,
  ExpertsOptions,
  FormatOptions,
  HeadLossOptions,
  Int8Options,
  Int8QuantizeOptions,
  LayoutOptions,
  LoraOptions,
  MlpInput,
  MlpOptions,
  MlpPass,
  NormOptions,
  ProductOptions,
  QuantizeOptions,
  RopeOptions,
  RowQuantized,
  SampleOptions,
} from "./ops/index.js";
export type * from "./optimizer/options.js";
export type { Info } from "./runtime/info.js";
export type { Quaver } from "./runtime/runtime.js";
export type { WeightParts } from "./tensors/int8-weight.js";
export type { Placement, Shape } from "./tensors/tensor.js";
export type { Container, Module, Tree } from "./tensors/tree.js";
export type { SaveOptions } from "./files/writer.js";
export type {
  GenerateOptions,
  JobOptions,
  JobProgress,
  LoadOptions,
  LoadProgress,
} from "./models/inputs/options.js";
export type { Chat, Ids, Message, Prompt } from "./models/inputs/prompts.js";
export type { FileContents, ModelSource } from "./models/sources/source.js";
export type { ModelTensor } from "./models/training/model-tensor.js";
export type {
  AdapterOptions,
  BatchOptions,
  GradientOptions,
  LossOptions,
} from "./models/training/options.js";
export type { LoadAdapterOptions, SaveAdapterOptions } from "./models/training/training.js";
