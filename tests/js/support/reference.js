// Seeded inputs, and the layers' formulas in float64. Matrices are flat and row-major.

/** Uniform in ±scale. */
export function random(count, seed, scale = 1) {
  let state = Math.imul(seed, 0x9e3779b1) | 1;
  return Float32Array.from({ length: count }, () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state / 2 ** 31) * scale;
  });
}

export function randomTensor(qv, shape, seed, scale = 1, dtype = "float32") {
  const count = shape.reduce((a, b) => a * b, 1);
  return qv.tensor(random(count, seed, scale), shape, { dtype });
}

export const values = (tensor) => Array.from(tensor.toFloat32Array());

export function rows(flat, width) {
  return Array.from({ length: flat.length / width }, (_, row) =>
    Array.from(flat.slice(row * width, (row + 1) * width)),
  );
}

export function transposed(flat, width) {
  const all = rows(flat, width);
  return all[0].flatMap((_, column) => all.map((row) => row[column]));
}

const sum = (list) => list.reduce((a, b) => a + b, 0);

/** a bᵀ + bias, for matrices of `depth` columns. */
export function product(a, b, depth, bias) {
  const right = rows(b, depth);
  return rows(a, depth).flatMap((row) =>
    right.map((other, n) => sum(row.map((value, k) => value * other[k])) + (bias?.[n] ?? 0)),
  );
}

export const columnSums = (flat, width) =>
  rows(transposed(flat, width), flat.length / width).map(sum);

export const ACTIVATIONS = {
  none: (z) => z,
  relu: (z) => Math.max(z, 0),
  sqrelu: (z) => Math.max(z, 0) ** 2,
  silu: (z) => z / (1 + Math.exp(-z)),
  gelu_approx: (z) => (z / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (z + 0.044715 * z ** 3))),
};

function slope(formula, z) {
  return (formula(z + 1e-7) - formula(z - 1e-7)) / 2e-7;
}

/** A layer's output, and a function from that output's gradient to the others. */
export function layer(x, weight, bias, depth, activation = "none") {
  const width = weight.length / depth;
  const z = product(x, weight, depth, bias);
  const { silu, [activation]: formula } = ACTIVATIONS;
  const half = width / 2;
  const gated = activation === "swiglu";
  const y = gated
    ? rows(z, width).flatMap((row) => row.slice(half).map((up, j) => silu(row[j]) * up))
    : z.map(formula);
  const backward = (gradY) => {
    const gradZ = z.map((value, at) => {
      if (!gated) return gradY[at] * slope(formula, value);
      const grad = gradY[Math.floor(at / width) * half + (at % half)];
      return grad * (at % width < half ? slope(silu, value) * z[at + half] : silu(z[at - half]));
    });
    return {
      x: product(gradZ, transposed(weight, depth), width),
      weight: product(transposed(gradZ, width), transposed(x, depth), x.length / depth),
      bias: columnSums(gradZ, width),
    };
  };
  return { y, backward };
}
