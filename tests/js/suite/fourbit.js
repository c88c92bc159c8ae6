// The formats nf4 and fp4.
import { close, ok, same, test, throws } from "../support/check.js";
import { ArgumentError, Int8Linear, Int8MLP, ShapeError } from "../support/quaver.js";
import { randomTensor } from "../support/reference.js";

test("4-bit codes are bitsandbytes', with a byte's high half first", (qv) => {
  const matrix = qv.tensor(Float32Array.of(2, -2, 0, 1, -0.6), [1, 5]);
  for (const [format, wanted] of [
    ["nf4", [0xf0, 0x7c, 0x47]],
    ["fp4", [0x3b, 0x05, 0xc0]],
  ]) {
    const { codes, scales } = qv.int8WeightQuantize(matrix, { format }).export();
    same([...codes.toArray(), ...scales.toArray()], [...wanted, 2]);
  }
});

test("each 4-bit kernel is close to the float layer over the decoded weight", (qv) => {
  for (const options of [{ format: "nf4" }, { format: "fp4", blockSize: 128, nested: true }]) {
    const layer = Int8Linear.fromFloat(randomTensor(qv, [130, 160], 1), null, options);
    const exact = new Int8Linear(layer.weight, null, { mode: "weight_only" });
    for (const rows of [1, 5, 20]) {
      const [x, gradY] = [randomTensor(qv, [rows, 160], 2), randomTensor(qv, [rows, 130], 3)];
      const wanted = qv.dense(x, layer.dequantize()).toArray();
      close(layer.forward(x), wanted, rows > 16 ? 0.012 : 2e-4);
      close(exact.forward(x), wanted);
      close(
        layer.backward(gradY).x,
        qv.denseBackwardInput(gradY, layer.dequantize()).gradX.toArray(),
      );
    }
  }
});

test("an MLP of 4-bit layers gives what its layers do", (qv) => {
  const fc1 = Int8Linear.fromFloat(randomTensor(qv, [70, 128], 1), null, {
    format: "nf4",
    activation: "silu",
  });
  const fc2 = Int8Linear.fromFloat(randomTensor(qv, [9, 70], 2), null, {
    format: "fp4",
    nested: true,
  });
  const x = randomTensor(qv, [3, 128], 3);
  same(new Int8MLP(fc1, fc2).forward(x), fc2.forward(fc1.forward(x)));
});

test("a nested weight is exported, borrowed, encoded again and saved", (qv) => {
  const options = { format: "nf4", blockSize: 32 };
  const weight = qv.int8WeightQuantize(randomTensor(qv, [7, 45], 1), { ...options, nested: true });
  same([weight.blockSize, weight.nested, weight.byteLength], [32, true, 158 + 10 + 4 + 4]);
  const values = weight.dequantize();
  const { codes, scales, ...nested } = weight.export();
  same(
    qv.int8WeightBorrow(codes, scales, { ...options, ...nested, shape: [7, 45] }).dequantize(),
    values,
  );
  same(
    qv.int8WeightQuantize(values, { ...options, nested: true, previous: weight }).dequantize(),
    values,
  );
  same(qv.weightEmbedding(weight, Int32Array.of(6, 1)), qv.embedding(values, Int32Array.of(6, 1)));

  const fc = new Int8Linear(weight, null, { mode: "weight_only" });
  const file = qv.deserialize(qv.serialize({ fc }));
  ok(file.names.includes("fc.weight.quant_state.bitsandbytes__nf4"));
  const loaded = file.loadInt8Layer("fc");
  same([loaded.weight.nested, loaded.options.mode], [true, "weight_only"]);
  same(loaded.dequantize(), values);
});

test("misusing a 4-bit format names the cause", (qv) => {
  const matrix = randomTensor(qv, [4, 64], 1);
  const format = "nf4";
  throws(
    () => Int8Linear.fromFloat(matrix, null, { format, threshold: 6 }),
    ArgumentError,
    /nf4 has no threshold/,
  );
  throws(() => qv.int8WeightQuantize(matrix, { format, blockSize: 48 }), ArgumentError, /48/);
  const { codes, scales } = qv.int8WeightQuantize(matrix, { format }).export();
  throws(() => qv.int8WeightBorrow(codes, scales, { format }), ArgumentError, /shape/);
  throws(() => qv.int8WeightBorrow(codes, scales, { format, shape: [5, 64] }), ShapeError, /codes/);
});
