// Tensors past 2^31 elements, and a model whose save must not double its memory.
import fs from "node:fs";
import { test } from "node:test";

import { init, Int8Linear, Optimizer, SizeOverflowError } from "quaver";
import { close, ok, same, throws } from "./support/check.js";
import { scratchFolder } from "./support/project.js";
import { randomTensor } from "./support/reference.js";

const SIZES = [2 ** 30 + 4096, 2 ** 31, 2 ** 31 + 65536];

/** Pages of zeros that are only read cost no memory. */
function endingIn(qv, size, value) {
  const tensor = qv.zeros([size], "bfloat16");
  lastOf(tensor).write([value]);
  return tensor;
}

const lastOf = (tensor, count = 1) => tensor.view([count], { offset: tensor.size - count });

function testLarge(name, body, engine = "native") {
  test(name, async (t) => {
    const qv = await init({ engine });
    t.after(() => qv.dispose());
    await body(qv);
  });
}

testLarge("block-wise codes reach the last of 2^31 values and more", (qv) => {
  for (const size of SIZES)
    qv.scope(() => {
      const { codes, scales } = qv.blockwiseQuantize(endingIn(qv, size, 3));
      same([codes.shape, lastOf(scales, 2).toArray()], [[size], [0, 3]]);
      same(lastOf(qv.blockwiseDequantize(lastOf(codes, 256), lastOf(scales)), 2).toArray(), [0, 3]);
    });
});

testLarge("a layer and an optimizer reach the last of more than 2^31 values", (qv) => {
  const x = endingIn(qv, SIZES[2], 3);
  const ones = qv.tensor(Array(4096).fill(1), [1, 4096]);
  close(lastOf(Int8Linear.fromFloat(ones).forward(x.reshape([-1, 4096])), 2), [0, 3], 1e-2);
  const param = qv.zeros(x.shape, x.dtype);
  new Optimizer(param, "sgd", { lr: 1, beta1: 0 }).step(x);
  same(lastOf(param, 2).toFloat32Array(), [0, -3]);
});

testLarge("an array of more than 4 GiB becomes a tensor", (qv) => {
  const data = new Float32Array(SIZES[0]).fill(3, -1);
  same(lastOf(qv.tensor(data), 2).toArray(), [0, 3]);
});

testLarge(
  "WebAssembly refuses those sizes",
  (qv) => {
    for (const size of SIZES)
      throws(() => endingIn(qv, size, 3), SizeOverflowError, /overflow|address/);
  },
  "wasm",
);

function residentBytes(field) {
  return 1024 * fs.readFileSync("/proc/self/status", "utf8").match(`${field}:\\s*(\\d+)`)[1];
}

for (const engine of ["native", "wasm"])
  testLarge(
    `saving eight large layers changes no output, and keeps no copy (${engine})`,
    async (qv) => {
      const layers = qv.scope(() => {
        const matrix = randomTensor(qv, [8192], 1, 0.03).view([4096, 4096], { strides: [1, 1] });
        return Array.from({ length: 8 }, () => Int8Linear.fromFloat(matrix));
      });
      const x = randomTensor(qv, [4096], 2);
      const forward = () =>
        qv.scope(() => layers.reduce((y, layer) => layer.forward(y), x).toArray());
      const [y, before, path] = [forward(), qv.memory(), `${scratchFolder()}/model.safetensors`];

      fs.writeFileSync("/proc/self/clear_refs", "5"); // resets the peak
      const resident = residentBytes("VmRSS");
      await qv.save(path, layers);
      // WebAssembly has no files, so it makes the whole of one in memory.
      if (engine === "native") ok(residentBytes("VmHWM") - resident <= layers[0].weight.byteLength);
      same([forward(), qv.memory()], [y, before]);
      same((await qv.open(path)).names.slice(0, 3), ["0.SCB", "0.weight", "0.weight_format"]);
    },
    engine,
  );
