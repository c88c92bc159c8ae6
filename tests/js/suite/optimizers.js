import { close, ok, same, test, throws } from "../support/check.js";
import { ArgumentError, FusedDense, Int8Linear, Optimizer, ShapeError } from "../support/quaver.js";
import { random, randomTensor, values } from "../support/reference.js";

const norm = (list) => Math.hypot(...list);
const mix = (beta, old, fresh) => beta * old + (1 - beta) * fresh;

/** Adam's update at rate 1, with `extra` added to the corrected first moment. */
function adamUpdate(s, g, t, eps, extra = 0) {
  [s.m, s.v] = [mix(0.9, s.m, g), mix(0.999, s.v, g * g)];
  return (s.m / (1 - 0.9 ** t) + extra) / (Math.sqrt(s.v / (1 - 0.999 ** t)) + eps);
}

const eachValue = (rule) => (p, g, state, t) =>
  p.map((value, at) => rule(value, g[at], state[at], t));

// The rules of docs/optimizers.md with their defaults, at a rate of LR.
const LR = 0.05;
const RULES = {
  adam: eachValue((p, g, s, t) => p * (1 - LR * 0.01) - LR * adamUpdate(s, g, t, 1e-8)),
  ademamix: eachValue(
    (p, g, s, t) =>
      p * (1 - LR * 0.01) - LR * adamUpdate(s, g, t, 1e-8, 5 * (s.slow = mix(0.9999, s.slow, g))),
  ),
  sgd: eachValue((p, g, s) => p - LR * (s.m = 0.9 * s.m + g)),
  rmsprop: eachValue((p, g, s) => p - (LR * g) / (Math.sqrt((s.v = mix(0.99, s.v, g * g))) + 1e-8)),
  adagrad: eachValue((p, g, s) => p - (LR * g) / (Math.sqrt((s.v += g * g)) + 1e-10)),
  lion: eachValue((p, g, s) => {
    const direction = Math.sign(mix(0.9, s.m, g));
    s.m = mix(0.99, s.m, g);
    return p - LR * direction;
  }),
  lamb(p, g, state, t) {
    const update = g.map((each, at) => adamUpdate(state[at], each, t, 1e-6));
    const rate = (LR * norm(p)) / norm(update);
    return p.map((value, at) => value - rate * update[at]);
  },
  lars(p, g, state) {
    const rate = (LR * 1e-3 * norm(p)) / norm(g);
    return p.map((value, at) => value - (state[at].m = 0.9 * state[at].m + rate * g[at]));
  },
};

for (const [method, rule] of Object.entries(RULES))
  test(`${method} follows its rule with 32-bit state, and closely with 8-bit`, (qv) => {
    const start = Array.from(random(4100, 1));
    const params = [qv.tensor(start), qv.tensor(start)];
    const optimizers = [32, 8].map(
      (bits, at) => new Optimizer(params[at], method, { lr: LR, bits }),
    );
    const state = start.map(() => ({ m: 0, v: 0, slow: 0 }));
    let expected = start;
    for (let step = 1; step <= 5; step++) {
      const grad = Array.from(random(4100, 10 + step));
      expected = rule(expected, grad, state, step);
      for (const optimizer of optimizers) optimizer.step(qv.tensor(grad));
    }
    const movement = (list) => list.map((value, at) => value - start[at]);
    close(params[0], expected);
    close(movement(values(params[1])), movement(expected), 0.1);
    const { step, first, second } = optimizers[1].state[""];
    same([step.item(), (first ?? second).dtype], [5, "uint8"]);
  });

test("a value far quieter than its block's loudest takes full steps", (qv) => {
  const param = qv.tensor(new Array(4096).fill(0));
  const grad = qv.tensor(Array.from({ length: 4096 }, (_, at) => (at % 256 ? 1 : 1e4)));
  const optimizer = new Optimizer(param, "adam", { lr: 1, weightDecay: 0 });
  for (let step = 0; step < 20; step++) optimizer.step(grad);
  close(param, new Array(4096).fill(-20), 0.2);
});

test("momentum whose codes were zeroed moves nothing", (qv) => {
  const param = qv.tensor(new Array(4096).fill(0));
  const optimizer = new Optimizer(param, "sgd", { lr: 1 });
  optimizer.step(qv.tensor(Array.from(random(4096, 1))));
  const { first } = optimizer.state[""];
  first.write(first.toArray().map((code, at) => (at % 2 ? 0 : code)));
  const odd = () => values(param).filter((_, at) => at % 2);
  const before = odd();
  optimizer.step(qv.tensor(new Array(4096).fill(0)));
  same(odd(), before);
});

test("schedules, overrides and null gradients act by name", (qv) => {
  const params = { a: qv.tensor([0]), nested: [qv.tensor([0]), qv.tensor([0])], b: qv.tensor([0]) };
  const optimizer = new Optimizer(params, "sgd", {
    lr: 1,
    beta1: 0,
    overrides: { "nested.0": { maximize: true } },
  });
  const one = qv.tensor([1]);
  optimizer.step({ a: one, nested: [one, one], b: one });
  optimizer.options.lr = 10;
  optimizer.step({ a: one, nested: [one, null], b: one, unused: one });
  optimizer.options.lrTensor = qv.tensor([100]);
  optimizer.step({ a: null, nested: null, b: one });
  same(
    Object.values(optimizer.params).map((param) => param.item()),
    [-11, 11, -1, -111],
  );
});

test("an undefined option leaves the shared one, and is no value for a schedule", (qv) => {
  const w = qv.tensor([0]);
  const optimizer = new Optimizer({ w }, "sgd", {
    method: undefined,
    lr: 1,
    beta1: 0,
    eps: undefined,
    overrides: { w: { lr: undefined } },
    stepOptions: { lossScale: qv.tensor([4]) },
  });
  const grads = { w: qv.tensor([8]) };
  optimizer.step(grads, { lossScale: undefined });
  same(w.item(), -2);
  optimizer.step(grads, { lossScale: null });
  same(w.item(), -10);
  for (const lr of [undefined, null]) {
    optimizer.options.lr = lr;
    throws(() => optimizer.step(grads), ArgumentError, new RegExp(`options.lr is ${lr}`));
  }
  same(w.item(), -10);
  throws(() => new Optimizer(w, "sgd", { method: "lion" }), ArgumentError, /"lion".*"sgd"/);
});

test("a parameter's own lr replaces a shared lrTensor", (qv) => {
  const [params, one] = [[qv.zeros([1]), qv.zeros([1])], qv.tensor([1])];
  const options = { lrTensor: qv.tensor([4]), overrides: { 0: { lr: 1 } } };
  new Optimizer(params, "sgd", options).step([one, one]);
  same(
    params.map((param) => param.item()),
    [-1, -4],
  );
});

test("a step unscales and clips, and an overflow skips it", (qv) => {
  const param = qv.zeros([2]);
  const [gradNorm, overflow] = [qv.zeros([]), qv.zeros([])];
  const stepOptions = { maxGradNorm: 1, lossScale: qv.tensor([2]), overflow, detectOverflow: true };
  const optimizer = new Optimizer([param], "sgd", { lr: 1, stepOptions });
  optimizer.step([qv.tensor([6, 8])], { gradNorm });
  close(gradNorm, [5]);
  optimizer.step([qv.tensor([Infinity, 8])]);
  close(param, [-0.6, -0.8]);
  same([overflow.item(), optimizer.state[0].step.item()], [1, 1]);
});

test("stochastic rounding depends on the seed", (qv) => {
  const run = (seed) => {
    const param = qv.tensor(Array(256).fill(1), [256], { dtype: "bfloat16" });
    new Optimizer(param, "sgd", { lr: 2e-3, stochasticRounding: true, seed }).step(param.to());
    return param.toArray().join();
  };
  ok(run(1) === run(1) && run(1) !== run(2 ** 30 + 1));
});

test("a thousand parameters step in one call", (qv) => {
  const params = Array.from({ length: 1000 }, () => qv.zeros([1]));
  new Optimizer(params, "sgd", { lr: 1 }).step(params.map((_, at) => qv.tensor([at + 1])));
  same(
    params.map((param) => -param.item()),
    params.map((_, at) => at + 1),
  );
});

test("an adapter learns through a frozen int8 layer", (qv) => {
  const adapter = new FusedDense(randomTensor(qv, [64, 64], 1, 0.1), qv.zeros([64]), {
    activation: "gelu",
  });
  const frozen = Int8Linear.fromFloat(randomTensor(qv, [4, 64], 2, 0.3));
  const x = randomTensor(qv, [48, 64], 3);
  const targets = Int32Array.from({ length: 48 }, (_, at) => at % 4);
  const optimizer = new Optimizer({ adapter }, "adam", { lr: 0.01 });
  const step = () => {
    const pass = adapter.forwardSaving(x);
    const { loss, gradLogits } = qv.crossEntropyWithGrad(frozen.forward(pass.y), targets);
    optimizer.step({ adapter: adapter.backward(frozen.backward(gradLogits).x, pass) });
    return loss.item();
  };
  const losses = Array.from({ length: 40 }, () => qv.scope(step));
  ok(
    losses[0] > 1.2 && losses.at(-1) < 0.05,
    `the loss went from ${losses[0]} to ${losses.at(-1)}`,
  );
});

test("an optimizer refuses bad options and gradients, and changes nothing", (qv) => {
  const w = qv.tensor([1, 2]);
  const [optimizer, grad, short] = [new Optimizer({ w }), w.to(), qv.zeros([1])];
  const before = qv.memory();
  throws(() => new Optimizer([]), ArgumentError, /no tensor/);
  throws(() => new Optimizer([w, 3]), ArgumentError, /params.1 is 3/);
  throws(() => new Optimizer([w], "adamax"), ArgumentError, /"adamax".*"lion"/);
  throws(
    () => new Optimizer([w], "adam", { learningRate: 1 }),
    ArgumentError,
    /learningRate is unknown/,
  );
  throws(() => new Optimizer([w], "adam", { lr: -1 }), ArgumentError, /lr/);
  throws(() => new Optimizer([w], "adam", { nesterov: true }), ArgumentError, /nesterov/);
  throws(() => new Optimizer([w], "adam", { bits: 4 }), ArgumentError, /bits is 4/);
  throws(
    () => new Optimizer([w], "adam", { overrides: { w: {} } }),
    ArgumentError,
    /overrides.w is unknown/,
  );
  throws(
    () => new Optimizer([w, grad], "adam", { overrides: { 1: { eps: -1 } } }),
    ArgumentError,
    /eps/,
  );
  throws(() => optimizer.step({ weight: grad }), ArgumentError, /grads.w is missing/);
  throws(() => optimizer.step({ w: short }), ShapeError, /grad/);
  throws(() => optimizer.step({ w: grad }, { clip: 1 }), ArgumentError, /clip is unknown/);
  for (const held of [optimizer.params, optimizer.state, optimizer.state.w])
    throws(() => Object.assign(held, { w: grad, step: grad }), TypeError, /./);
  same([qv.memory(), w.toArray(), optimizer.state.w.step.item()], [before, [1, 2], 0]);
});
