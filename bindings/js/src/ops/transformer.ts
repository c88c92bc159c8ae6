/**
 * What stands between a transformer's linear layers, and the choice of a token. Positions, slots,
 * sequences and counters are int32. Heads may be views: with a packed last axis they aren't copied.
 */
import { record } from "../common/checks.js";
import type { FloatDType } from "../common/names.js";
import { NewOutput } from "../engine/table.js";
import type { Session } from "../session/session.js";
import { call, NEW } from "../tensors/call.js";
import type { Tensor } from "../tensors/tensor.js";

/** The options of both norms. */
export interface NormOptions {
  /** Is added to x first. */
  residual?: Tensor;
  /** Gets that sum. It may be x or `residual`. */
  sum?: Tensor;
  /** Default: 1e-5. */
  eps?: number;
}

/** qv_rope_options. */
export interface RopeOptions {
  /** Pair i is elements 2i and 2i + 1 (GPT-J), not i and i + P (Llama). */
  interleaved?: boolean;
  /** Multiplies cos and sin, as YaRN's attention factor does. Default: 1. */
  factor?: number;
}

/** qv_attention_options. */
export interface AttentionOptions {
  /** A query sees no later key. */
  causal?: boolean;
  /** Above 0, it sees only keys fewer than this many positions away. */
  window?: number;
  /** Of the scores. Default: 1 / sqrt(D). */
  scale?: number;
  /** float32 [..., T, H], which gets the logarithm of the softmax's denominator. */
  logSumExp?: Tensor;
}

/** qv_sample_options. */
export interface SampleOptions {
  /** Divides the logits; 0 is `argmax`. Default: 1. */
  temperature?: number;
  /** Above 0, keeps only this many of the greatest logits. */
  topK?: number;
  /** Then keeps the fewest greatest that hold this share of the probability. */
  topP?: number;
  seed?: number | bigint;
}

/** a + b, where b has a's shape or only its last sizes. */
export function add(s: Session, a: Tensor, b: Tensor): Tensor {
  return call(s, "add", { a, b, y: NEW }).y;
}

/** x / sqrt(mean(x²) + eps) * weight for each row. */
export function rmsNorm(
  s: Session,
  x: Tensor,
  weight?: Tensor | null,
  options: NormOptions = {},
): Tensor {
  const { residual, sum, ...rest } = record("options", options);
  return call(s, "rmsNorm", { x, weight, residual, options: rest, y: NEW, sum }).y;
}

/**
 * The gradient of `rmsNorm`'s x, which is also the residual's. `sum` is what that normed: its `sum`,
 * or its x if it had no residual. `gradSum` is the gradient of that `sum`, and `gradWeight` gets the
 * weight's.
 */
export function rmsNormBackward(
  s: Session,
  gradY: Tensor,
  sum: Tensor,
  weight?: Tensor | null,
  options: { gradSum?: Tensor; gradWeight?: Tensor; eps?: number } = {},
): Tensor {
  const { gradSum, gradWeight, ...rest } = record("options", options);
  const inputs = { gradY, sum, weight, gradSum, options: rest };
  return call(s, "rmsNormBackward", { ...inputs, gradX: NEW, gradWeight }).gradX;
}

/** `rmsNorm` of x less its mean, plus a bias of the weight's dtype. */
export function layerNorm(
  s: Session,
  x: Tensor,
  weight?: Tensor | null,
  bias?: Tensor | null,
  options: NormOptions = {},
): Tensor {
  const { residual, sum, ...rest } = record("options", options);
  return call(s, "layerNorm", { x, weight, bias, residual, options: rest, y: NEW, sum }).y;
}

/** Turns pair i of each head of x [..., H, D] by positions [...] * frequencies [P] (float32). */
export function rope(
  s: Session,
  x: Tensor,
  positions: Tensor,
  frequencies: Tensor,
  options: RopeOptions = {},
): Tensor {
  return call(s, "rope", { x, positions, frequencies, options, y: NEW }).y;
}

/** The gradient of `rope`'s x. */
export function ropeBackward(
  s: Session,
  gradY: Tensor,
  positions: Tensor,
  frequencies: Tensor,
  options: RopeOptions = {},
): Tensor {
  return call(s, "ropeBackward", { gradY, positions, frequencies, options, gradX: NEW }).gradX;
}

/**
 * `rope` of q. Writes that of k, and v, to the rows `slots` of `keys` and `values` [C, G, D].
 * `qNorm` and `kNorm` are the weights [D] of an RMSNorm that each head gets first, with `eps`.
 */
export function ropeAndCache(
  s: Session,
  q: Tensor,
  k: Tensor,
  v: Tensor,
  positions: Tensor,
  frequencies: Tensor,
  slots: Tensor,
  keys: Tensor,
  values: Tensor,
  options: RopeOptions & { qNorm?: Tensor; kNorm?: Tensor; eps?: number } = {},
): Tensor {
  const { qNorm, kNorm, ...rest } = record("options", options);
  const inputs = { q, k, v, positions, frequencies, slots, qNorm, kNorm, options: rest };
  return call(s, "ropeAndCache", { ...inputs, turnedQ: NEW, keys, values }).turnedQ;
}

/**
 * softmax(scale q kᵀ) v for q [..., T, H, D] and k and v [..., C, G, D]. Instead of leading sizes,
 * `sequences` [S, 4] may give each one's first query, number of queries, first key and number of keys.
 */
export function attention(
  s: Session,
  q: Tensor,
  k: Tensor,
  v: Tensor,
  sequences?: Tensor | null,
  options: AttentionOptions = {},
): Tensor {
  const { logSumExp, ...rest } = record("options", options);
  return call(s, "attention", { q, k, v, sequences, options: rest, y: NEW, logSumExp }).y;
}

/** The gradients of `attention`, from its arguments and both of its results. */
export function attentionBackward(
  s: Session,
  gradY: Tensor,
  q: Tensor,
  k: Tensor,
  v: Tensor,
  y: Tensor,
  logSumExp: Tensor,
  sequences?: Tensor | null,
  options: Omit<AttentionOptions, "logSumExp"> = {},
): { gradQ: Tensor; gradK: Tensor; gradV: Tensor } {
  const inputs = { gradY, q, k, v, sequences, y, logSumExp, options };
  return call(s, "attentionBackward", { ...inputs, gradQ: NEW, gradK: NEW, gradV: NEW });
}

/** One row for each sequence of x [..., T, K], or for each in `attention`'s table: by default the mean. */
export function pool(
  s: Session,
  x: Tensor,
  sequences?: Tensor | null,
  options: {
    pooling?: "mean" | "first" | "last" | "max";
    normalize?: boolean;
    dtype?: FloatDType;
  } = {},
): Tensor {
  const { dtype, ...rest } = record("options", options);
  return call(s, "pool", { x, sequences, options: rest, y: new NewOutput(dtype) }).y;
}

/** The index of each row's first greatest value, or -1 for a row that holds a NaN. */
export function argmax(s: Session, logits: Tensor): Tensor {
  return call(s, "argmax", { logits, tokens: NEW }).tokens;
}

/** Draws each row's token, by a hash of the seed and the row's counter, such as its position. */
export function sample(
  s: Session,
  logits: Tensor,
  counters: Tensor,
  options: SampleOptions = {},
): Tensor {
  return call(s, "sample", { logits, counters, options, tokens: NEW }).tokens;
}
