/** A mixture of experts, whose matrices are stacked by rows into two weights. */
import { flag, record } from "../common/checks.js";
import type { Session } from "../session/session.js";
import { call, NEW, newIf } from "../tensors/call.js";
import type { Int8Weight } from "../tensors/int8-weight.js";
import type { Tensor } from "../tensors/tensor.js";
import type { Int8Options } from "./options.js";

/** qv_experts_options. With an adapter, an expert's matrix [N, K] acts as W + loraScale B A. */
export interface ExpertsOptions extends Omit<Int8Options, "activation"> {
  /** Default: 1. */
  loraScale?: number;
  /** [E R, K]. */
  gateUpA?: Tensor;
  /** [E N, R]. */
  gateUpB?: Tensor;
  downA?: Tensor;
  downB?: Tensor;
}

/** Those of an adapter that wasn't given are null. */
export interface ExpertsGradients {
  gradX: Tensor;
  gradWeights: Tensor;
  gradGateUpA: Tensor | null;
  gradGateUpB: Tensor | null;
  gradDownA: Tensor | null;
  gradDownB: Tensor | null;
}

/** Each row's `topK` (default: 2) likeliest experts, with probabilities that by default add up to 1. */
export function chooseExperts(
  s: Session,
  logits: Tensor,
  options: { topK?: number; normalize?: boolean } = {},
): { indices: Tensor; weights: Tensor } {
  return call(s, "chooseExperts", { logits, options, indices: NEW, weights: NEW });
}

/**
 * The weighted sum of each token's experts. `gateUp` is [E 2I, H], with each expert's gate before
 * its up, and `down` [E H, I]. An index of E is skipped. `save` keeps `saved` for the backward pass.
 */
export function experts(
  s: Session,
  x: Tensor,
  indices: Tensor,
  weights: Tensor,
  gateUp: Int8Weight,
  down: Int8Weight,
  options: ExpertsOptions & { save?: boolean } = {},
): { y: Tensor; saved: Tensor | null } {
  const { save = false, ...rest } = record("options", options);
  const saved = newIf(flag("options.save", save));
  return call(s, "experts", { x, indices, weights, gateUp, down, options: rest, y: NEW, saved });
}

/** The gradients of `experts`. Without `saved`, it works that out again. */
export function expertsBackward(
  s: Session,
  gradY: Tensor,
  x: Tensor,
  indices: Tensor,
  weights: Tensor,
  gateUp: Int8Weight,
  down: Int8Weight,
  saved?: Tensor | null,
  options: ExpertsOptions = {},
): ExpertsGradients {
  const { gateUpA, gateUpB, downA, downB } = record("options", options);
  return call(s, "expertsBackward", {
    ...{ gradY, x, indices, weights, gateUp, down, saved, options, gradX: NEW, gradWeights: NEW },
    ...{ gradGateUpA: newIf(gateUpA), gradGateUpB: newIf(gateUpB) },
    ...{ gradDownA: newIf(downA), gradDownB: newIf(downB) },
  });
}
