/** Activations, and the float linear layer and MLP. z is a layer's output before its activation. */
import { choice, only } from "../checks.js";
import type { Activation } from "../names.js";
import type { Session } from "../session.js";
import type { Tensor } from "../tensor.js";
import {
  columnsOf,
  output,
  outputBias,
  outputRows,
  outputSaved,
  rowsOf,
  widthAfter,
  widthBefore,
} from "./outputs.js";
import type { BiasGradient, Optional } from "./outputs.js";

export interface ProductOptions {
  /** The cuBLASLt candidate to use, 0 to 7. Default: -1, Quaver's choice. */
  heuristic?: number;
  /** Let a GPU round float32 operands to TF32. */
  allowTf32?: boolean;
}

export interface DenseOptions extends ProductOptions {
  activation?: Activation;
}

export interface MlpOptions extends DenseOptions {
  /** Keep `saved` and `hidden` for the backward pass (0), only `saved` (1), or neither (2). */
  checkpointLvl?: 0 | 1 | 2;
}

export interface MlpPass {
  y: Tensor;
  saved: Tensor | null;
  hidden: Tensor | null;
}

const MLP_INPUTS = ["x", "weight1", "bias1", "weight2", "bias2"] as const;
export type MlpInput = (typeof MLP_INPUTS)[number];

/** activation(z). "swiglu" is silu(first half of the columns) * second half. */
export function activate(s: Session, z: Tensor, activation: Activation): Tensor {
  const y = outputRows(s, z, widthAfter(activation, columnsOf(z)));
  s.op("activate", { z, options: { activation }, y });
  return y;
}

/** z's gradient, and optionally its column sums. `saved` is z or a ReLU mask. */
export function activateBackward(
  s: Session,
  gradY: Tensor,
  saved: Optional,
  activation: Activation,
  options: BiasGradient = {},
): { gradZ: Tensor; gradBias: Tensor | null } {
  const { biasDtype } = only("options", options, ["biasDtype"]);
  const width = widthBefore(activation, columnsOf(gradY));
  const grads = {
    gradZ: outputRows(s, gradY, width),
    gradBias: outputBias(s, gradY, width, biasDtype),
  };
  s.op("activateBackward", { gradY, saved, options: { activation }, ...grads });
  return grads;
}

/** activation(x weightᵀ + bias), for x [..., K] and weight [N, K] of one dtype. */
export function dense(
  s: Session,
  x: Tensor,
  weight: Tensor,
  bias?: Optional,
  options: DenseOptions = {},
): Tensor {
  const y = outputRows(s, x, widthAfter(options.activation, rowsOf(weight)));
  s.op("dense", { x, weight, bias, options, y });
  return y;
}

/** `dense`, and z; or for ReLU, unless `mask` is false, one bit a value, set where z > 0. */
export function denseSaving(
  s: Session,
  x: Tensor,
  weight: Tensor,
  bias: Optional,
  { mask = true, ...options }: DenseOptions & { mask?: boolean } = {},
): { y: Tensor; saved: Tensor } {
  const y = outputRows(s, x, widthAfter(options.activation, rowsOf(weight)));
  const saved = outputSaved(s, x, rowsOf(weight), options.activation, mask);
  s.op("dense", { x, weight, bias, options, y, saved });
  return { y, saved };
}

/** (gradZ weight) * activation'(saved). The activation, `saved` and bias are the layer before's. */
export function denseBackwardInput(
  s: Session,
  gradZ: Tensor,
  weight: Tensor,
  saved?: Optional,
  { biasDtype, ...options }: DenseOptions & BiasGradient = {},
): { gradX: Tensor; gradBias: Tensor | null } {
  const width = widthBefore(options.activation, columnsOf(weight));
  const grads = {
    gradX: outputRows(s, gradZ, width),
    gradBias: outputBias(s, gradZ, width, biasDtype),
  };
  s.op("denseBackwardInput", { gradZ, weight, saved, options, ...grads });
  return grads;
}

/** The weight's gradient gradZᵀ x, and optionally the bias's. */
export function denseBackwardWeight(
  s: Session,
  gradZ: Tensor,
  x: Tensor,
  { biasDtype, ...options }: ProductOptions & BiasGradient = {},
): { gradWeight: Tensor; gradBias: Tensor | null } {
  const gradWeight = output(s, x, [columnsOf(gradZ), columnsOf(x)]);
  const gradBias = outputBias(s, x, columnsOf(gradZ), biasDtype);
  s.op("denseBackwardWeight", { gradZ, x, options, gradWeight, gradBias });
  return { gradWeight, gradBias };
}

/** activation(x weight1ᵀ + bias1) weight2ᵀ + bias2. Defaults: "gelu_approx", and level 2. */
export function mlp(
  s: Session,
  x: Tensor,
  weight1: Tensor,
  bias1: Optional,
  weight2: Tensor,
  bias2: Optional,
  { activation = "gelu_approx", checkpointLvl = 2, ...options }: MlpOptions = {},
): MlpPass {
  const level = choice("options.checkpointLvl", checkpointLvl, [0, 1, 2]);
  const width = rowsOf(weight1);
  const pass = {
    y: outputRows(s, x, rowsOf(weight2)),
    saved: level < 2 ? outputSaved(s, x, width, activation, level === 0) : null,
    hidden: level === 0 ? outputRows(s, x, widthAfter(activation, width)) : null,
  };
  s.op("mlp", { x, weight1, bias1, weight2, bias2, options: { activation, ...options }, ...pass });
  return pass;
}

/** The gradients of those of `mlp`'s five inputs that exist and are `wanted` (default: all). */
export function mlpBackward(
  s: Session,
  gradY: Tensor,
  x: Tensor,
  weight1: Tensor,
  bias1: Optional,
  weight2: Tensor,
  bias2: Optional,
  saved?: Optional,
  hidden?: Optional,
  {
    activation = "gelu_approx",
    wanted = MLP_INPUTS,
    ...options
  }: DenseOptions & { wanted?: readonly MlpInput[] } = {},
): Record<`grad${Capitalize<MlpInput>}`, Tensor | null> {
  for (const name of wanted) choice("each of options.wanted", name, MLP_INPUTS);
  const gradient = (name: MlpInput, input: Optional): Tensor | null =>
    input && wanted.includes(name) ? output(s, input) : null;
  const grads = {
    gradX: gradient("x", x),
    gradWeight1: gradient("weight1", weight1),
    gradBias1: gradient("bias1", bias1),
    gradWeight2: gradient("weight2", weight2),
    gradBias2: gradient("bias2", bias2),
  };
  const inputs = { gradY, x, weight1, bias1, weight2, saved, hidden };
  s.op("mlpBackward", { ...inputs, options: { activation, ...options }, ...grads });
  return grads;
}
