// Every op on seeded shapes, dtypes, layouts and values. The C suite holds the arithmetic to float64;
// these hold the binding to the same result however it is asked.
import { ok, same, test, throws, TOLERANCES } from "../support/check.js";
import { Draw, FLOATS } from "../support/draw.js";
import { ArgumentError, Optimizer, Tensor } from "../support/quaver.js";

const SEEDS = 12;
const ACTIVATIONS = ["relu", "gelu", "gelu_approx", "sqrelu", "silu", "swiglu"];
const LAYOUTS = ["row", "col32", "col_turing", "col_ampere"];
const METHODS = ["adam", "lamb", "lars", "lion", "sgd", "rmsprop", "adagrad", "ademamix"];

/** A layer from k inputs to h outputs, which are n before the activation; and a second to p. */
function sizes(d) {
  const [activation, k, h, p] = [d.pick(ACTIVATIONS), d.size(), d.size(), d.size()];
  const rows = (width, ...rest) => d.floats([...d.rows, width], ...rest);
  const int8 = {
    mode: d.pick(["auto", "llm_int8", "weight_only"]),
    threshold: d.pick([0, 0.5, 6]),
    backward: d.pick(["float", "int8"]),
  };
  const [n, biasDtype] = [activation === "swiglu" ? 2 * h : h, d.pick([undefined, ...FLOATS])];
  return {
    d,
    activation,
    k,
    h,
    n,
    p,
    rows,
    int8,
    biasDtype,
    codes: (shape) => d.integers(shape, "int8", -128, 127),
  };
}

const dense = ({ d, rows, k, n, activation }) => [
  rows(k),
  d.floats([n, k]),
  d.bias(n),
  { activation },
];
const int8Linear = ({ d, rows, k, n, activation, int8 }) => [
  rows(k),
  d.weight([n, k]),
  d.bias(n),
  { ...int8, activation },
];
const mlp = ({ d, rows, k, n, h, p }) => [
  rows(k),
  d.floats([n, k]),
  d.bias(n),
  d.floats([p, h]),
  d.bias(p),
];
const int8Mlp = ({ d, rows, k, n, h, p }) => [
  rows(k),
  d.weight([n, k]),
  d.bias(n),
  d.weight([p, h]),
];
const experts = ({ d, rows, k, h, int8 }) => [
  rows(k + 1),
  d.integers([...d.rows, 2], "int32", 0, 3),
  rows(2),
  d.weight([3 * 2 * (h + 1), k + 1]),
  d.weight([3 * (k + 1), h + 1]),
  { ...int8, downA: d.floats([3 * 2, h + 1]), downB: d.floats([3 * (k + 1), 2]) },
];
const adapter = ({ d, k, n, p }) => [d.floats([p, k]), d.floats([n, p]), { dropout: 0.2, seed: 3 }];
const headLoss = ({ d, rows, k, n, int8 }) => [
  rows(k),
  d.weight([n + 1, k]),
  d.integers(d.rows, "int32", 0, n),
  { chunkRows: 3, layer: int8 },
];
const quantizeRows = ({ rows, k, int8 }) => [rows(k), { threshold: int8.threshold }];
const crossEntropy = ({ d, rows, k }) => [
  rows(k + 1),
  d.integers(d.rows, "int32", -1, k),
  { ignoreIndex: -1 },
];
const blockwise = (d) => ({
  blockSize: d.pick([32, 64, 256]),
  book: d.pick(["signed", "unsigned"]),
});

/** For each op, a draw of its arguments, with its options last. */
const ARGUMENTS = {
  activate: ({ rows, n, activation }) => [rows(n), activation],
  activateBackward: ({ rows, h, n, activation, biasDtype }) => [
    rows(h),
    rows(n),
    activation,
    { biasDtype },
  ],
  dense,
  denseSaving: dense,
  denseBackwardInput: ({ d, rows, p, h, n, activation, biasDtype }) => [
    rows(p),
    d.floats([p, h]),
    rows(n),
    { activation, biasDtype },
  ],
  denseBackwardWeight: ({ rows, n, k, biasDtype }) => [rows(n), rows(k), { biasDtype }],
  mlp: (s) => [...mlp(s), { activation: s.activation, checkpointLvl: s.d.below(3) }],
  mlpBackward: (s) => [s.rows(s.p), ...mlp(s), null, null, { activation: s.activation }],
  int8WeightQuantize: ({ d, n, k }) => [d.floats([n, k])],
  int8WeightBorrow: ({ d, codes, n, k }) => [codes([n, k]), d.floats([n], "float32")],
  int8Linear,
  int8LinearSaving: int8Linear,
  int8LinearBackwardInput: ({ d, rows, n, k, int8 }) => [rows(n), d.weight([n, k]), int8],
  int8LinearBackwardWeight: ({ rows, n, k, int8, biasDtype }) => [
    rows(n),
    rows(k),
    { ...int8, biasDtype },
  ],
  int8Mlp: (s) => [
    ...int8Mlp(s),
    s.d.bias(s.p),
    { ...s.int8, activation: s.activation, save: s.d.pick([true, false]) },
  ],
  int8MlpBackward: (s) => [
    s.rows(s.p),
    ...int8Mlp(s),
    null,
    { ...s.int8, activation: s.activation, biasDtypes: [s.biasDtype, s.d.dtype] },
  ],
  chooseExperts: ({ rows, k }) => [rows(k + 3), { topK: 3 }],
  experts,
  expertsBackward: (s) => [s.rows(s.k + 1), ...experts(s).toSpliced(-1, 0, null)],
  int8QuantizeRows: quantizeRows,
  int8QuantizeDouble: quantizeRows,
  int8DequantizeRows: ({ d, codes, k }) => [
    codes([...d.rows, k]),
    d.floats(d.rows, "float32"),
    { dtype: d.dtype },
  ],
  int8Matmul: ({ d, codes, n, k }) => [codes([...d.rows, k]), codes([n, k])],
  int8DequantizeProduct: ({ d, n }) => [
    d.integers([...d.rows, n], "int32", -1e5, 1e5),
    d.floats(d.rows, "float32"),
    d.floats([n], "float32"),
    d.bias(n),
    { dtype: d.dtype },
  ],
  int8Tile: ({ d, codes, n, k }) => [
    codes([n, k]),
    d.pick(LAYOUTS),
    { transpose: d.pick([true, false]) },
  ],
  int8Untile: ({ d, codes }) => [
    codes([32, 32]),
    "col_ampere",
    [1 + d.below(32), 1 + d.below(32)],
    { transpose: d.pick([true, false]) },
  ],
  extractColumns: ({ d, n, k, p }) => [
    d.floats([n, k]),
    d.integers([p], "int32", -1, k),
    { transpose: d.pick([true, false]) },
  ],
  blockwiseQuantize: ({ d, rows, k }) => [
    rows(k),
    { ...blockwise(d), nested: d.pick([true, false]) },
  ],
  blockwiseDequantize({ d, n, k }) {
    const options = { ...blockwise(d), dtype: d.dtype };
    return [
      d.integers([n, k], "uint8", 0, 255),
      d.floats([Math.ceil((n * k) / options.blockSize)], "float32"),
      null,
      null,
      options,
    ];
  },
  embedding: ({ d, n, k }) => [d.floats([n, k]), d.integers(d.rows, "int32", 0, n)],
  weightEmbedding: ({ d, n, k }) => [
    d.weight([n, k]),
    d.integers(d.rows, "int32", 0, n),
    { dtype: d.dtype },
  ],
  add: ({ d, rows, k }) => [rows(k), d.floats([k])],
  argmax: ({ rows, k }) => [rows(k)],
  attention: ({ d, n, p }) => [d.floats([n, 4, 8]), d.floats([p, 2, 8]), d.floats([p, 2, 8])],
  layerNorm: ({ d, rows, k }) => [rows(k), d.floats([k]), d.floats([k])],
  pool: ({ d, p, k }) => [d.floats([...d.rows, p, k]), null, { pooling: d.pick(["mean", "max"]) }],
  rmsNorm: ({ d, rows, k }) => [rows(k), d.bias(k), { eps: 0.1 }],
  rope: ({ d, p }) => [
    d.floats([p, 2, 8]),
    d.integers([p], "int32", 0, 99),
    d.floats([3], "float32"),
  ],
  ropeBackward: (s) => ARGUMENTS.rope(s),
  rmsNormBackward: (s) => [s.rows(s.k), ...ARGUMENTS.rmsNorm(s)],
  attentionBackward: (s) => [
    s.d.floats([s.n, 4, 8]),
    ...ARGUMENTS.attention(s),
    s.d.floats([s.n, 4, 8]),
    s.d.floats([s.n, 4], "float32"),
  ],
  loraLinear: (s) => [s.rows(s.k), s.d.weight([s.n, s.k]), s.d.bias(s.n), ...adapter(s)],
  loraLinearBackward: (s) => [s.rows(s.n), s.rows(s.k), s.d.floats([s.n, s.k]), ...adapter(s)],
  headLoss,
  headLossWithGrad: headLoss,
  sample: ({ d, rows, k }) => [rows(k), d.integers(d.rows, "int32", 0, 99), { topP: 0.9 }],
  ropeAndCache({ d }) {
    const caches = [d.floats([3, 2, 8]), d.floats([3, 2, 8])];
    d.bases.length = 0; // the op writes to those
    const heads = [4, 2, 2].map((count) => d.floats([1, count, 8]));
    const [positions, slots] = [99, 2].map((most) => d.integers([1], "int32", 0, most));
    return [...heads, positions, d.floats([4], "float32"), slots, ...caches];
  },
  embeddingBackward: ({ d, rows, n, k }) => [rows(k), d.integers(d.rows, "int32", 0, n), n],
  crossEntropy,
  crossEntropyWithGrad: crossEntropy,
};

function tensorsOf(result) {
  if (result instanceof Tensor) return [result];
  if (result.export) return [...Object.values(result.export()), result.dequantize()];
  return Object.values(result).filter(Boolean);
}

/** Bit for bit, except that a GPU's float product may choose its kernel by the operands' layout. */
function agree(actual, expected, tolerance) {
  same(actual.length, expected.length);
  for (const [at, tensor] of expected.entries()) {
    const other = actual[at];
    same([other.shape, other.dtype], [tensor.shape, tensor.dtype]);
    if (!FLOATS.includes(tensor.dtype)) same(other, tensor);
    else if (tensor.device === "cpu") same(other.toFloat32Array(), tensor.toFloat32Array());
    else
      agreeClosely(
        other.toFloat32Array(),
        tensor.toFloat32Array(),
        Math.max(tolerance, TOLERANCES[tensor.dtype]),
      );
  }
}

function agreeClosely(actual, expected, tolerance) {
  const most = tolerance * Math.hypot(1, ...expected.filter(Number.isFinite));
  ok(
    actual.every((value, at) =>
      Number.isFinite(expected[at])
        ? Math.abs(value - expected[at]) <= most
        : !Number.isFinite(value),
    ),
  );
}

/** `call` gives tensors: from packed arguments, from views, and from views on another thread. */
async function holdsForSeeds(qv, name, call) {
  const first = [...name].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 1e6, 0);
  for (let seed = first; seed < first + SEEDS; seed++) {
    const results = [];
    try {
      for (const [scatters, suffix] of [
        [false, ""],
        [true, ""],
        [true, "Async"],
      ]) {
        results.push(await call(sizes(new Draw(qv, seed, scatters)), suffix));
      }
      for (const result of results.slice(1))
        agree(result, results[0], TOLERANCES[new Draw(qv, seed).dtype]);
    } catch (error) {
      throw new Error(`seed ${seed}: ${error.stack}`);
    }
  }
}

test("every op has a draw of arguments", (qv) => {
  const ops = Object.getOwnPropertyNames(qv).filter((name) => !name.endsWith("Async"));
  same(Object.keys(ARGUMENTS).sort(), ops.sort());
});

for (const [op, draw] of Object.entries(ARGUMENTS))
  test(`${op} gives one result from packed tensors, views and another thread`, (qv) =>
    holdsForSeeds(qv, op, async (drawn, suffix) => {
      const args = draw(drawn);
      const { handles } = qv.memory();
      if (args.at(-1).constructor === Object)
        for (const wrong of [64, "relu", { unknown: 1 }])
          throws(() => qv[op](...args.slice(0, -1), wrong), ArgumentError, /options/);
      const made = qv[op + suffix](...args);
      if (!suffix) same(qv.memory().handles - handles, made.dispose ? 1 : tensorsOf(made).length);
      const result = await made;
      for (const [base, values] of drawn.d.bases) same(base.toArray(), values);
      return tensorsOf(result);
    }));

test("a copy gives one result from and into packed tensors and views", (qv) =>
  holdsForSeeds(qv, "copy", async ({ d, rows, k }, suffix) => {
    const [source, destination, written] = [rows(k), rows(k, d.pick(FLOATS)), rows(k)];
    const values = await source[`toArray${suffix}`]();
    return [
      destination.copyFrom(source),
      written.write(values),
      source.to({ dtype: d.pick(FLOATS) }),
    ];
  }));

test("a step gives one result from packed tensors, views and another thread", (qv) =>
  holdsForSeeds(qv, "step", async ({ d, rows, k, n }, suffix) => {
    const tensors = (finite) => [
      rows(k, d.dtype, { finite }),
      d.floats([n, k], d.dtype, { finite }),
    ];
    const params = tensors(true);
    const options = { lr: 0.1, bits: d.pick([8, 32]), min8bitSize: 0, blockSize: 32 };
    const optimizer = new Optimizer(params, d.pick(METHODS), options);
    for (const maxGradNorm of [0, 1])
      await optimizer[`step${suffix}`](tensors(false), { maxGradNorm });
    return [...params, ...Object.values(optimizer.state).flatMap(Object.values)];
  }));
