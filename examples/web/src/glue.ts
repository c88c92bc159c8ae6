/** What a BERT encoder does between its linear layers. Matrices are row-major. */
/* eslint-disable @typescript-eslint/no-non-null-assertion -- the loops stay within their arrays */
import type { Quaver, Tensor } from "quaver";

/** A sentence's rows among a batch's tokens. */
export interface Span {
  start: number;
  length: number;
}

export interface Norm {
  gain: Float32Array;
  bias: Float32Array;
  epsilon: number;
}

/** Replaces `rows` by the layer norm of rows + residual. */
export function addAndNormalize(rows: Float32Array, residual: Float32Array, norm: Norm): void {
  const { gain, bias, epsilon } = norm;
  const width = gain.length;
  for (let start = 0; start < rows.length; start += width) {
    let sum = 0;
    let squares = 0;
    for (let i = start; i < start + width; i++) {
      const value = rows[i]! + residual[i]!;
      rows[i] = value;
      sum += value;
      squares += value * value;
    }
    const mean = sum / width;
    const scale = 1 / Math.sqrt(Math.max(squares / width - mean * mean, 0) + epsilon);
    for (let i = 0; i < width; i++)
      rows[start + i] = (rows[start + i]! - mean) * scale * gain[i]! + bias[i]!;
  }
}

/** Replaces each row by the softmax of `scale` times it. */
export function softmax(rows: Float32Array, width: number, scale = 1): Float32Array {
  for (let start = 0; start < rows.length; start += width) {
    const end = start + width;
    let largest = -Infinity;
    let sum = 0;
    for (let i = start; i < end; i++) if (rows[i]! > largest) largest = rows[i]!;
    for (let i = start; i < end; i++) sum += rows[i] = Math.exp((rows[i]! - largest) * scale);
    for (let i = start; i < end; i++) rows[i] = rows[i]! / sum;
  }
  return rows;
}

/** Multi-head attention within each sentence, over matrices of [tokens, width]. */
export function attend(
  qv: Quaver,
  { query, key, value }: Record<"query" | "key" | "value", Tensor>,
  heads: number,
  spans: Span[],
): Tensor {
  const width = query.shape[1]!;
  const size = width / heads;
  const mixed = qv.zeros(query.shape);
  for (const { start, length } of spans) {
    qv.scope(() => {
      const scores = qv.zeros([heads, length, length]);
      const parts = Array.from({ length: heads }, (_, head) => ({
        place: { offset: start * width + head * size, strides: [width, 1] },
        weights: scores.view([length, length], { offset: head * length * length }),
      }));
      for (const { place, weights } of parts) {
        const [x, weight] = [query, key].map((matrix) => matrix.view([length, size], place));
        qv.run("dense", { x, weight, y: weights });
      }
      scores.write(softmax(scores.toFloat32Array(), length, size ** -0.5));
      for (const { place, weights } of parts) {
        const weight = value.view([length, size], place);
        // This op multiplies by its weight as it is, where `dense` transposes it.
        qv.run("denseBackwardInput", {
          gradZ: weights,
          weight,
          gradX: mixed.view([length, size], place),
        });
      }
    });
  }
  return mixed;
}

/** The mean of a sentence's rows, scaled to length 1. */
export function pool(rows: Float32Array, width: number, { start, length }: Span): Float32Array {
  const sums = new Float32Array(width);
  for (let row = start; row < start + length; row++)
    for (let i = 0; i < width; i++) sums[i] = sums[i]! + rows[row * width + i]!;
  const norm = Math.hypot(...sums);
  return sums.map((sum) => sum / norm);
}

export function stack(rows: Float32Array[]): Float32Array {
  const matrix = new Float32Array(rows.length * (rows[0]?.length ?? 0));
  for (const [index, row] of rows.entries()) matrix.set(row, index * row.length);
  return matrix;
}
