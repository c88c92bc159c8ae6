import { ok, same, test, throws } from "../support/check.js";
import { init, Int8Linear, OutOfMemoryError } from "../support/quaver.js";

const MB = 2 ** 20;

test("results outlive growth, and tensors work above 2 GB", async (qv) => {
  const result = qv.activate(Float32Array.of(-1, 2, 3), "relu");
  const array = result.toArray();
  const fillers = [qv.zeros([256 * MB], "uint8")];
  same(
    [array, result.toArray()],
    [
      [0, 2, 3],
      [0, 2, 3],
    ],
  );

  fillers.push(qv.zeros([1024 * MB], "uint8"), qv.zeros([1024 * MB], "uint8"));
  const data = Float32Array.from({ length: MB }, (_, at) => (at % 5) - 2);
  const high = qv.tensor(data, [1024, 1024]);
  const layer = Int8Linear.fromFloat(high, null, { mode: "weight_only" });
  const first = qv.tensor(Array.from({ length: 1024 }, (_, at) => Number(at === 0)));
  ok(high.toArray().every((value, at) => value === data[at]));
  for (const y of [layer.forward(first), await layer.forwardAsync(first)])
    ok(y.toArray().every((value, row) => Math.abs(value - data[row * 1024]) < 0.01));
  same(result.toArray(), [0, 2, 3]);
});

test("running out of memory is a typed error that spares older layers", async (_, options) => {
  // Filling all 4 GiB takes seconds, so only the runs with one thread do.
  const wasm = options.threads === 1 ? {} : { maximumBytes: 800 * MB };
  const qv = await init({ ...options, wasm });
  const small = Int8Linear.fromFloat(qv.tensor([2, 0, 0, 2], [2, 2]), null, {
    mode: "weight_only",
  });
  const x = qv.tensor([1, -1]);
  const expected = small.forward(x);
  const makeLayer = (rows) =>
    qv.scope(
      () => new Int8Linear(qv.int8WeightBorrow(qv.zeros([rows, MB], "int8"), qv.zeros([rows]))),
    );
  const layers = [makeLayer(350)];
  // A 64-bit process would fill the machine first, so it asks for more than can be addressed.
  const rows = qv.info().engine === "wasm" ? 350 : 2 ** 28;
  throws(
    () => {
      while (layers.length < 20) layers.push(makeLayer(rows));
    },
    OutOfMemoryError,
    /can't allocate \d+ bytes|allocating \d+ bytes of GPU memory failed/,
  );
  same([small.forward(x), await small.forwardAsync(x)], [expected, expected]);
  layers.pop().dispose();
  same(makeLayer(350).weight.shape, [350, MB]);
  qv.dispose();
});

test("a capped WebAssembly memory can be filled to the last byte, and emptied", async (_, options) => {
  const qv = await init({ ...options, engine: "wasm", wasm: { maximumBytes: 8 * MB } });
  const x = qv.tensor([1, -1]);
  const held = [];
  for (const bytes of [MB, 4096, 1])
    throws(
      () => {
        for (;;) held.push(qv.zeros([bytes], "uint8"));
      },
      OutOfMemoryError,
      /memory/,
    );
  throws(() => qv.activate(x, "relu"), OutOfMemoryError, /memory/);
  ok(qv.memory().bytes > 6 * MB);
  for (const tensor of held) tensor.dispose();
  same(qv.activate(x, "relu").toArray(), [1, 0]);
  qv.dispose();
});
