import { ok, rejects, same, test, throws } from "../support/check.js";
import {
  ArgumentError,
  BusyError,
  DisposedError,
  init,
  Int8Linear,
  Optimizer,
  ShapeError,
} from "../support/quaver.js";
import { randomTensor } from "../support/reference.js";

test("asynchronous forms give the synchronous ones' bits", async (qv) => {
  const [x, matrix] = [randomTensor(qv, [70, 200], 1), randomTensor(qv, [150, 200], 2)];
  const weight = await qv.int8WeightQuantizeAsync(matrix);
  const results = await Promise.all([
    qv.int8LinearAsync(x, weight),
    qv.denseAsync(x, matrix),
    new Int8Linear(weight).forwardAsync(x),
  ]);
  same(results, [qv.int8Linear(x, weight), qv.dense(x, matrix), results[0]]);
  same(await results[1].toArrayAsync(), results[1].toArray());
});

test("background chains calls, and frees what it doesn't return", async (qv) => {
  const [x, matrix] = [randomTensor(qv, [3, 8], 1), randomTensor(qv, [8, 8], 2)];
  const chain = () => {
    const layer = Int8Linear.fromFloat(matrix);
    return layer.forward(layer.forward(x).transpose(0, 0));
  };
  const y = await qv.background(chain);
  same(qv.memory().handles, 3);
  same(y, qv.scope(chain));
});

test("queued calls run in order", async (qv) => {
  const [param, grad] = [qv.zeros([1]), qv.tensor([1])];
  const optimizer = new Optimizer(param, "sgd", { lr: 1, beta1: 0 });
  const seen = [1, 10, 100].map((lr) => {
    optimizer.options.lr = lr;
    return Promise.all([optimizer.stepAsync(grad), param.toArrayAsync()]);
  });
  same(
    (await Promise.all(seen)).map(([, array]) => array[0]),
    [-1, -11, -111],
  );
});

test("a synchronous call that would race is refused, and others go ahead", async (qv) => {
  const [param, grad] = [qv.zeros([2]), qv.tensor([1, 2])];
  const pending = new Optimizer(param, "sgd", { lr: 1 }).stepAsync(grad);
  throws(() => param.toArray(), BusyError, /await/);
  throws(() => qv.activate(param.view([1]), "relu"), BusyError, /z is in use/);
  throws(() => grad.write([0, 0]), BusyError, /await/);
  throws(() => qv.serialize({ param }), BusyError, /await/);
  same(grad.toArray(), [1, 2]);
  await pending;
  same(param.toArray(), [-1, -2]);
  await rejects(
    qv.background(() => qv.activate(grad, "relu").toArray()),
    BusyError,
    /await/,
  );
  await rejects(
    qv.background(() => grad.toArrayAsync().catch(() => 0)),
    ArgumentError,
    /asynchronous/,
  );
});

test("the event loop and other calls go on during a long one", async (_, options) => {
  const qv = await init({ ...options, device: "cpu" }); // on a GPU it isn't long
  const [x, matrix] = [randomTensor(qv, [384, 1024], 1), randomTensor(qv, [1024, 1024], 2)];
  const expected = qv.dense(x, matrix).toArray();
  await qv.activateAsync(x, "relu");
  let turns = 0;
  const timer = setInterval(() => qv.scope(() => (turns += qv.tensor([1]).item())), 0);
  const results = await qv.background(() => Array.from({ length: 12 }, () => qv.dense(x, matrix)));
  clearInterval(timer);
  ok(turns > 0, `no timer fired on ${options.engine}`);
  for (const y of results) ok(y.toArray().every((value, at) => value === expected[at]));
  qv.dispose();
});

test("disposing an input, or the runtime, waits for the calls that need it", async (qv) => {
  const z = qv.tensor([-1, 2]);
  const pending = qv.activateAsync(z, "relu");
  z.dispose();
  throws(() => z.toArray(), DisposedError, /disposed/);
  same([(await pending).toArray(), qv.memory().handles], [[0, 2], 1]);

  const last = qv.activateAsync(Float32Array.of(1), "relu");
  qv.dispose();
  ok((await last).disposed);
  same(qv.memory(), { handles: 0, bytes: 0 });
});

test("a failure rejects with its type, skips the rest, and spares later calls", async (qv) => {
  const [x, matrix, target] = [qv.tensor([1, 2]), qv.zeros([4, 3]), qv.zeros([2])];
  const before = qv.memory();
  const failing = qv.background(() => [qv.dense(x, matrix), target.copyFrom(x)]);
  const later = x.toArrayAsync();
  await rejects(failing, ShapeError, /weight|x/);
  await rejects(qv.denseAsync(x, matrix, null, { activation: "tanh" }), ArgumentError, /tanh/);
  await rejects(qv.int8WeightQuantizeAsync(x), ShapeError, /matrix/);
  same([await later, target.toArray(), qv.memory()], [[1, 2], [0, 0], before]);
});

test("a call on another thread leaves its input array alone", async (qv) => {
  const input = Float32Array.of(-1, 2, -3, 4);
  const pending = qv.activateAsync(input, "relu");
  same(input, [-1, 2, -3, 4]);
  input[1] = 99;
  same(
    [(await pending).toArray(), input],
    [
      [0, 2, 0, 4],
      [-1, 99, -3, 4],
    ],
  );
});
