// A long training run on each engine.
import { test } from "node:test";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";

import { FusedDense, init, Int8Linear, Optimizer } from "quaver";
import { ok, same } from "./support/check.js";
import { randomTensor } from "./support/reference.js";

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");

ok(process.execArgv.includes("--single-threaded"), "run this as `scripts/test js_soak`");

const MB = 2 ** 20;
const STEPS = 100_000;

function usedBytes() {
  collectGarbage();
  const { rss, heapUsed, heapTotal } = process.memoryUsage();
  return { scripts: heapUsed, native: rss - heapTotal };
}

for (const engine of ["native", "wasm"])
  test(`${STEPS} training steps keep memory flat (${engine})`, async () => {
    // WebAssembly's memory starts at 1 MiB. Held there, it has no room for one leak a step.
    const qv = await init({ engine, device: "cpu", threads: 1, wasm: { maximumBytes: MB } });
    const adapter = new FusedDense(randomTensor(qv, [8, 8], 1), qv.zeros([8]));
    const head = qv.scope(() => Int8Linear.fromFloat(randomTensor(qv, [4, 8], 2)));
    const optimizer = new Optimizer(adapter, "adam", { min8bitSize: 0 });
    const [x, targets] = [randomTensor(qv, [4, 8], 3), qv.tensor(Int32Array.of(0, 1, 2, 3))];
    const step = () => {
      const pass = adapter.forwardSaving(x);
      const { loss, gradLogits } = qv.crossEntropyWithGrad(head.forward(pass.y), targets);
      optimizer.step(adapter.backward(head.backward(gradLogits).x, pass, { input: false }));
      return loss;
    };
    const before = qv.memory();
    let loss, warm;
    for (let count = 0; count < STEPS; count++) {
      if (count === STEPS / 5) warm = usedBytes();
      const result = count % 50 ? qv.scope(step) : await qv.background(step);
      loss = result.item();
      result.dispose();
    }
    const used = usedBytes();
    same([qv.memory(), optimizer.state.weight.step.item(), loss < 0.01], [before, STEPS, true]);
    // The smallest leak, of 32 bytes a step, would be 2.5 MB.
    for (const [kind, most] of Object.entries({ scripts: 0.5 * MB, native: 2 * MB }))
      ok(used[kind] - warm[kind] < most, `${kind} memory grew by ${used[kind] - warm[kind]} bytes`);
    qv.dispose();
  });
