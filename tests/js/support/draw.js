// Seeded choices of shapes, dtypes, layouts and values.
import { random } from "./reference.js";

const SIZES = [0, 1, 1, 2, 3, 7, 8, 17, 33];
export const FLOATS = ["float32", "float16", "bfloat16"];

const sizeOf = (shape) => shape.reduce((a, b) => a * b, 1);

export class Draw {
  /** Each buffer that a view was cut from, with the values that it must still hold. */
  bases = [];
  #qv;
  #numbers;
  #taken = 0;
  #scatters;

  /** The same seed gives the same tensors: packed, or as views if it `scatters`. */
  constructor(qv, seed, scatters) {
    [this.#qv, this.#numbers, this.#scatters] = [qv, random(4096, seed), scatters];
    this.dtype = this.pick(FLOATS);
    this.rows = Array.from({ length: this.pick([0, 1, 1, 2, 3]) }, () =>
      this.pick([0, 1, 2, 2, 3, 5]),
    );
  }

  below(limit) {
    return Math.floor(Math.abs(this.#numbers[this.#taken++]) * 2 ** 20) % limit;
  }

  pick(choices) {
    return choices[this.below(choices.length)];
  }

  size() {
    return this.pick(SIZES);
  }

  /** Tiny, usual, with outliers or all zero, and now and then with a NaN or Inf. */
  floats(shape, dtype = this.dtype, { finite = false } = {}) {
    const data = random(sizeOf(shape), this.below(1e6), this.pick([0, 1e-4, 1, 1, 1, 8]));
    const odd = this.pick([NaN, -Infinity, ...Array(14).fill(0)]);
    data[this.below(data.length || 1)] = finite ? 0 : odd;
    return this.#place(data, shape, dtype);
  }

  integers(shape, dtype, least, most) {
    const spread = (value) => least + (Math.floor(Math.abs(value)) % (most - least + 1));
    return this.#place(
      Array.from(random(sizeOf(shape), this.below(1e6), 1e7), spread),
      shape,
      dtype,
    );
  }

  /** A bias of any float type, or none. */
  bias(width) {
    return this.pick([true, false]) ? this.floats([width], this.pick(FLOATS)) : null;
  }

  weight(shape) {
    const codes = this.integers(shape, "int8", -128, 127);
    const scales = random(shape[0], this.below(1e6)).map(Math.abs);
    return this.#qv.int8WeightBorrow(codes, this.#place(scales, [shape[0]], "float32"));
  }

  /** Lays the axes out in any order, with gaps, backwards, and from an odd offset. */
  #place(data, shape, dtype) {
    const order = shape.map((_, axis) => [this.below(4), axis]).sort(([a], [b]) => a - b);
    const strides = [];
    let [offset, extent] = [this.below(4), 1];
    for (const [, axis] of order.reverse()) {
      const step = extent * this.pick([1, 1, 1, 2, -1]);
      strides[axis] = step;
      extent = Math.abs(step) * (shape[axis] || 1) + this.pick([0, 0, 1]);
      if (step < 0) offset -= step * Math.max(shape[axis] - 1, 0);
    }
    if (!this.#scatters) return this.#qv.tensor(data, shape, { dtype });

    const buffer = Array(extent + 4).fill(77);
    for (let flat = 0; flat < data.length; flat++) {
      let [at, rest] = [offset, flat];
      for (let axis = shape.length - 1; axis >= 0; axis--) {
        at += (rest % shape[axis]) * strides[axis];
        rest = Math.floor(rest / shape[axis]);
      }
      buffer[at] = data[flat];
    }
    const base = this.#qv.tensor(buffer, undefined, { dtype });
    this.bases.push([base, base.toArray()]);
    return base.view(shape, { offset, strides });
  }
}
