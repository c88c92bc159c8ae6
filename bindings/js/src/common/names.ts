/** The spellings of the C API's enumerations, which are Python's too. */
import { show } from "./checks.js";
import { DeviceError, DTypeError } from "./errors.js";

export const VERSION = "0.1.0";

/** The element types that layers and optimizers compute with. */
export type FloatDType = "float32" | "float16" | "bfloat16";
/** The element types of tensors. */
export type DType = FloatDType | "int8" | "uint8" | "int32";
/** Where a tensor lives. "pinned" is host memory that a GPU can stream from; "cuda" is "cuda:0". */
export type Device = "cpu" | "pinned" | "cuda" | `cuda:${number}`;
/** "gelu" is the erf form and "gelu_approx" the tanh one. "swiglu" halves the columns. */
export type Activation = "none" | "relu" | "gelu" | "gelu_approx" | "sqrelu" | "silu" | "swiglu";
/**
 * What an int8 layer does with x. "auto" quantizes each row but for its own outliers, unless floats
 * are faster. "llm_int8" keeps an outlier's whole column float. "weight_only" never quantizes x.
 */
export type Mode = "auto" | "llm_int8" | "weight_only";
/**
 * How a weight is quantized. "int8" is LLM.int8(). "int8_rotated" turns weight and input by a fixed
 * orthogonal matrix first: it is closer to float, and gives the same bits on every device.
 * "nf4" and "fp4" are bitsandbytes' 4-bit formats.
 */
export type Format = "int8" | "int8_rotated" | "nf4" | "fp4";
/** Whether an int8 layer keeps its gradient in float, or quantizes that too. */
export type Backward = "float" | "int8";
/** Row-major, or one of cuBLASLt's orders, in which older checkpoints hold their codes. */
export type Layout = "row" | "col32" | "col_turing" | "col_ampere";
/** The dynamic code book over (-1, 1], or the one over [0, 1]. */
export type Book = "signed" | "unsigned";

/** 16-bit floats are held as their bits. */
export type TypedArray = Float32Array | Uint16Array | Int8Array | Uint8Array | Int32Array;

/** In the order of qv_dtype. */
export const ARRAY_TYPES = {
  float32: Float32Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  int32: Int32Array,
};
export const DTYPES = Object.keys(ARRAY_TYPES) as DType[];
const DEVICE_KINDS = ["auto", "cpu", "pinned", "cuda"];

export function dtypeIndex(dtype: unknown): number {
  const index = DTYPES.indexOf(dtype as DType);
  if (index < 0) throw new DTypeError(`dtype is ${show(dtype)}; expected ${DTYPES.join(", ")}`);
  return index;
}

export function deviceWords(device: unknown): [kind: number, index: number] {
  const match = /^(?:(auto|cpu|pinned)|cuda(?::(\d{1,6}))?)$/.exec(String(device));
  if (!match)
    throw new DeviceError(`device is ${show(device)}; expected cpu, pinned, cuda or cuda:N`);
  return [DEVICE_KINDS.indexOf(match[1] ?? "cuda"), Number(match[2] ?? 0)];
}

export function deviceName(kind: number, index: number): Device {
  const name = DEVICE_KINDS[kind];
  return name === "cuda" ? `cuda:${index}` : (name as Device);
}
