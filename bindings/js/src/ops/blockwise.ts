/** Block-wise 8-bit quantization. */
import type { Book, FloatDType } from "../names.js";
import type { Session } from "../session.js";
import { sizeOf } from "../tensor.js";
import type { Tensor } from "../tensor.js";
import { output, shapeOf } from "./outputs.js";
import type { Optional } from "./outputs.js";

export interface BlockwiseOptions {
  /** A power of two from 32 to 4096. Default: 256. */
  blockSize?: number;
  book?: Book;
  /** Replaces `book`: 256 float32 values. */
  customBook?: Tensor;
}

export interface Blockwise {
  codes: Tensor;
  scales: Tensor;
  nestedScales: Tensor | null;
  nestedOffset: Tensor | null;
}

/** 0 for a block size that will be refused. */
function blockCount(size: number, blockSize = 256): number {
  return blockSize >= 1 ? Math.ceil(size / blockSize) : 0;
}

/** Gives each value the code nearest to x / (its block's absmax); `nested`, the scales too. */
export function blockwiseQuantize(
  s: Session,
  x: Tensor,
  { nested = false, ...options }: BlockwiseOptions & { nested?: boolean } = {},
): Blockwise {
  const blocks = blockCount(sizeOf(shapeOf(x)), options.blockSize);
  const result = {
    codes: output(s, x, shapeOf(x), "uint8"),
    scales: output(s, x, [blocks], nested ? "uint8" : "float32"),
    nestedScales: nested ? output(s, x, [blockCount(blocks, options.blockSize)], "float32") : null,
    nestedOffset: nested ? output(s, x, [], "float32") : null,
  };
  s.op("blockwiseQuantize", { x, options, ...result });
  return result;
}

/** book[code] * scale, given the block size and book that `blockwiseQuantize` had. */
export function blockwiseDequantize(
  s: Session,
  codes: Tensor,
  scales: Tensor,
  nestedScales?: Optional,
  nestedOffset?: Optional,
  { dtype = "float32", ...options }: BlockwiseOptions & { dtype?: FloatDType } = {},
): Tensor {
  const x = output(s, codes, shapeOf(codes), dtype);
  s.op("blockwiseDequantize", { codes, scales, nestedScales, nestedOffset, options, x });
  return x;
}
