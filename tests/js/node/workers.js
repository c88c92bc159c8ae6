// Worker threads: each has its own environment, and on the addon they share one library.
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";

import { ok, same } from "../support/check.js";
import { engine, runScript } from "../support/project.js";

/** A worker's source, whose body has a runtime. */
const withRuntime = (body, options = "") =>
  `import(${JSON.stringify(import.meta.resolve("quaver"))}).then(async (quaver) => {
    const { parentPort, workerData } = await import("node:worker_threads");
    const qv = await quaver.init({ engine: "${engine}", threads: 2, ${options} });
    ${body}
  });`;

async function answerOf(source, workerData) {
  return (await once(new Worker(source, { eval: true, workerData }), "message"))[0];
}

test("a worker or the process may end in the middle of an asynchronous call", async () => {
  const busy = withRuntime(`const x = qv.zeros([700, 700]);
    await qv.denseAsync(x, x);
    setTimeout(() => process.exit(0), 5);
    for (;;) (await qv.denseAsync(x, x)).dispose();`);
  same(await once(new Worker(busy, { eval: true }), "exit"), [0]);
  same(await runScript(busy), "");
});

test("an array given to a worker's call is still whole", async () => {
  const source = withRuntime(
    'parentPort.postMessage((await qv.activateAsync(workerData, "sqrelu")).toArray());',
  );
  const input = Float32Array.of(1, -2, 3, 4);
  same(await answerOf(source, input), [1, 0, 9, 16]);
  same(input, [1, -2, 3, 4]);
});

test("workers that train at once get the bits of one alone, and their own errors", async () => {
  const source =
    withRuntime(`const wave = (count) => Float32Array.from({ length: count }, (_, i) => Math.sin(i * i));
    const body = quaver.Int8Linear.fromFloat(qv.tensor(wave(512 * 256), [512, 256]));
    const head = new quaver.FusedDense(qv.zeros([16, 512]));
    const [x, targets] = [qv.tensor(wave(64 * 256), [64, 256]), Int32Array.from({ length: 64 }, (_, i) => i % 16)];
    const optimizer = new quaver.Optimizer(head);
    const step = () => {
      const pass = head.forwardSaving(body.forward(x));
      optimizer.step(head.backward(qv.crossEntropyWithGrad(pass.y, targets).gradLogits, pass));
    };
    const { started, workers, id } = workerData;
    for (Atomics.add(started, 0, 1); Atomics.load(started, 0) < workers; ) Atomics.wait(started, 1, 0, 1);
    const errors = new Set();
    for (let turn = 0; turn < 30; turn++) {
      await (turn % 2 ? qv.background(step) : qv.scope(step));
      await qv.blockwiseQuantizeAsync(x, { blockSize: 100 + id }).catch((error) => errors.add(error.message.match(/\\d+/)[0]));
    }
    parentPort.postMessage({ weight: head.weight.toArray(), errors: [...errors] });`);
  const train = (workers) => {
    const started = new Int32Array(new SharedArrayBuffer(8));
    return Promise.all(
      Array.from({ length: workers }, (_, id) => answerOf(source, { started, workers, id })),
    );
  };
  const [{ weight }] = await train(1);
  same(
    weight.every((value) => value !== 0),
    true,
  );
  same(
    await train(4),
    ["100", "101", "102", "103"].map((size) => ({ weight, errors: [size] })),
  );
});

// The main thread never loads the addon, so it is also unloaded and loaded again.
test("a worker's handles are freed when it ends or is terminated", async () => {
  const source = withRuntime(
    `const filled = () => qv.zeros([4096, 2048]).copyFrom(qv.zeros([4096, 2048]));
    const [w, optimized] = [filled(), filled().view([2 ** 22])];
    const optimizer = new quaver.Optimizer({ optimized }, "adam", { bits: 32 });
    optimizer.step({ optimized: w.view([2 ** 22]) });
    const file = qv.deserialize(qv.serialize({ optimized }, { optimizer }));
    globalThis.held = [w, optimizer, file, file.view("optimized"), file.loadOptimizer({ optimized })];
    if (workerData) setInterval(() => 0, 1000);
    held.push(qv.int8WeightQuantizeAsync(w));
    parentPort.postMessage(process.memoryUsage.rss());`,
    'device: "cpu"',
  );
  const script = `import { once } from "node:events";
    import { Worker } from "node:worker_threads";
    const kept = [];
    for (const terminates of [false, false, true]) {
      const before = process.memoryUsage.rss();
      const worker = new Worker(${JSON.stringify(source)}, { eval: true, workerData: terminates, execArgv: [] });
      const [ended, [full]] = [once(worker, "exit"), await once(worker, "message")];
      await (terminates ? worker.terminate() : ended);
      kept.push([full - before, process.memoryUsage.rss() - before].map((bytes) => bytes >> 20));
    }
    console.log(JSON.stringify(kept.slice(1)));`;
  // glibc would otherwise keep freed blocks of this size for itself.
  const env = { ...process.env, MALLOC_MMAP_THRESHOLD_: "1000000" };
  for (const [used, left] of JSON.parse(await runScript(script, { env })))
    ok(used > 128 && left < 12, `${left} MiB of a worker's ${used} are left`);
});
