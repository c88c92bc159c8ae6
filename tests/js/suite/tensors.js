import { ok, same, test, throws } from "../support/check.js";
import {
  ArgumentError,
  DeviceError,
  DTypeError,
  ShapeError,
  SizeOverflowError,
  Tensor,
} from "../support/quaver.js";

test("a tensor takes its dtype from its array, and gives the same values back", (qv) => {
  const arrays = {
    float32: Float32Array.of(1.5, -0.25, NaN, Infinity),
    int8: Int8Array.of(-128, 127, 0, 1),
    uint8: Uint8Array.of(255, 0, 1, 2),
    int32: Int32Array.of(-(2 ** 31), 2 ** 31 - 1, 0, 1),
  };
  for (const [dtype, array] of Object.entries(arrays)) {
    const tensor = qv.tensor(array, [2, 2]);
    same(
      [tensor.dtype, tensor.shape, tensor.size, tensor.byteLength],
      [dtype, [2, 2], 4, array.byteLength],
    );
    ok(tensor.toArray() instanceof array.constructor);
    same(tensor.toArray(), array);
  }
});

test("lists, doubles and parts of a buffer become tensors", (qv) => {
  same(qv.tensor([1, 2.5]), qv.tensor(Float32Array.of(1, 2.5)));
  same(qv.tensor(Float64Array.of(1, 2.5)), qv.tensor(Float32Array.of(1, 2.5)));
  same(qv.tensor([3, -4], [2], { dtype: "int32" }).toArray(), [3, -4]);
  same(qv.tensor(Float32Array.of(1, 2, 3, 4).subarray(1, 3)).toArray(), [2, 3]);
});

test("16-bit floats convert from float32, or are given as bits", (qv) => {
  for (const [dtype, one] of [
    ["float16", 0x3c00],
    ["bfloat16", 0x3f80],
  ]) {
    same(qv.tensor([1, 1 + 2 ** -12], [2], { dtype }).toArray(), [one, one]);
    same(qv.tensor(Uint16Array.of(one), [], { dtype }).item(), 1);
    same(qv.zeros([2], dtype).write([0.5, -2]).toFloat32Array(), [0.5, -2]);
  }
});

test("scalars and empty tensors work", (qv) => {
  same(qv.tensor([7], []).item(), 7);
  same(qv.tensor([], [0, 3]).toArray(), []);
  same(qv.dense(qv.zeros([0, 3]), qv.zeros([5, 3])).shape, [0, 5]);
});

test("arrays are copied on the way in and out", (qv) => {
  const source = Float32Array.of(1, 2);
  const tensor = qv.tensor(source);
  source[0] = 9;
  const result = tensor.toArray();
  structuredClone(result, { transfer: [result.buffer] });
  same([result.length, tensor.toArray()], [0, [1, 2]]);
});

test("shared and resizable buffers are read as they are now", (qv) => {
  const { buffer: shared } = new WebAssembly.Memory({ initial: 1, maximum: 1, shared: true });
  const resizable = new ArrayBuffer(16, { maxByteLength: 4096 });
  const tracking = new Float32Array(resizable, 8);
  resizable.resize(20);
  for (const array of [new Float32Array(shared, 12, 3), tracking]) {
    array.set([1, 2, 3]);
    same(qv.tensor(array).toArray(), [1, 2, 3]);
  }
  const bytes = qv.serialize({ x: qv.tensor([5]) });
  new Uint8Array(shared).set(bytes, 1);
  same(
    qv
      .deserialize(new Uint8Array(shared, 1, bytes.length))
      .load("x")
      .item(),
    5,
  );
});

test("a buffer that was detached or has shrunk is refused, not taken for empty", (qv) => {
  const moved = Float32Array.of(1, 2);
  structuredClone(moved, { transfer: [moved.buffer] });
  const shrunk = new Float32Array(new ArrayBuffer(16, { maxByteLength: 16 }), 8, 2);
  shrunk.buffer.resize(4);
  for (const array of [moved, shrunk]) {
    throws(() => qv.tensor(array), ArgumentError, /data has no values.*detached/);
    throws(() => qv.activate(array, "relu"), ArgumentError, /detached/);
    throws(() => qv.zeros([2]).write(array), ArgumentError, /detached/);
    throws(() => qv.deserialize(array), ArgumentError, /bytes has no values/);
  }
  throws(() => qv.deserialize(moved.buffer), ArgumentError, /detached/);
});

test("views share memory, and ops read them through their strides", (qv) => {
  const base = qv.tensor([0, 1, 2, 3, 4, 5], [2, 3]);
  const turned = base.transpose();
  same(
    [turned.shape, turned.strides, turned.toArray()],
    [
      [3, 2],
      [1, 3],
      [0, 3, 1, 4, 2, 5],
    ],
  );
  same(base.reshape([-1, 2]).shape, [3, 2]);
  same(qv.dense(turned, qv.tensor([1, 10], [1, 2])).toArray(), [30, 41, 52]);
  base.view([2], { offset: 4, strides: [-3] }).write([40, 10]);
  base.dispose();
  same(turned.toArray(), [0, 3, 10, 40, 2, 5]);
});

test("bad data, shapes and views are refused by name", (qv) => {
  const tensor = qv.zeros([2, 3]);
  const before = qv.memory();
  throws(() => qv.tensor([1, 2, 3], [2, 2]), ShapeError, /3 values; expected 4/);
  throws(() => qv.tensor([[1], [2]]), DTypeError, /data\[0\] is an Array/);
  throws(() => qv.tensor([200], [1], { dtype: "int8" }), DTypeError, /200, which int8 can't/);
  throws(() => qv.tensor(new Uint16Array(2)), DTypeError, /Uint16Array with a dtype/);
  throws(() => qv.tensor(new BigInt64Array(2)), DTypeError, /BigInt64Array/);
  throws(() => new Tensor([1, 2]), ArgumentError, /Tensor has no public constructor/);
  throws(() => qv.tensor("12"), DTypeError, /data is "12"/);
  throws(() => qv.zeros([2], "float64"), DTypeError, /float64/);
  throws(() => qv.zeros([2], "float32", "gpu"), DeviceError, /"gpu"/);
  throws(() => qv.zeros([1.5]), ArgumentError, /shape\[0\] is 1.5/);
  throws(() => qv.zeros(3), ArgumentError, /shape is 3/);
  throws(() => qv.zeros([-1]), ShapeError, /shape\[0\] is -1/);
  throws(() => qv.zeros(Array(40).fill(1)), ShapeError, /rank is 40/);
  throws(() => qv.zeros([2 ** 40, 2 ** 40]), SizeOverflowError, /overflows/);
  throws(() => tensor.write(new Int32Array(6)), DTypeError, /Int32Array.*float32/);
  throws(() => tensor.view([7]), ShapeError, /outside/);
  throws(() => tensor.view(Array(40).fill(1)), ShapeError, /rank is 40/);
  throws(() => tensor.view([2], { strides: [1, 1] }), ShapeError, /2 strides/);
  throws(() => tensor.reshape([4, -1]), ShapeError, /6 values/);
  throws(() => tensor.transpose(0, 2), ShapeError, /axis 2/);
  throws(() => tensor.item(), ShapeError, /6 values/);
  throws(() => tensor.to({ dtype: "int8" }), DTypeError, /destination/);
  throws(() => tensor.to({ type: "int8" }), ArgumentError, /options.type is unknown/);
  same(qv.memory(), before);
});
