import { valuesOf } from "./arrays.js";
import type { Data } from "./arrays.js";
import { Storage } from "./cell.js";
import { integer, integers, only } from "./checks.js";
import { OutOfMemoryError, ShapeError } from "./errors.js";
import { Handle } from "./handle.js";
import { ARRAY_TYPES, deviceName, deviceWords, DTYPES, dtypeIndex, readDevice } from "./names.js";
import type { Device, DType, TypedArray } from "./names.js";
import type { Session } from "./session.js";

export type Shape = readonly number[];

export interface Placement {
  dtype?: DType;
  device?: Device;
}

interface Description {
  shape: Shape;
  dtype: DType;
  device: Device;
  /** Only if it may not be packed. */
  strides?: Shape | undefined;
  readOnly?: boolean;
}

export function sizeOf(shape: Shape): number {
  return shape.reduce((product, size) => product * size, 1);
}

function packedStrides(shape: Shape): number[] {
  return shape.map((_, axis) => sizeOf(shape.slice(axis + 1).map((size) => size || 1)));
}

function bytesFor({ shape, dtype }: Description): number {
  return sizeOf(shape) * ARRAY_TYPES[dtype].BYTES_PER_ELEMENT;
}

/** Values in the engine's memory or a GPU's. Arrays that go in or come out are copies. */
export class Tensor extends Handle {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly device: Device;
  readonly #description: Description;

  /** @internal */
  constructor(session: Session, address: number, description: Description, storages?: Storage[]) {
    super(session, address, "tensor_destroy", storages ?? [new Storage(bytesFor(description))]);
    this.shape = Object.freeze(description.shape);
    this.dtype = description.dtype;
    this.device = description.device;
    this.#description = description;
  }

  /** @internal */
  static zeros(session: Session, sizes: Shape, dtype: DType, where: Device): Tensor {
    const shape = integers("shape", sizes);
    const [kind, index] = deviceWords(where);
    const words = [kind, index, dtypeIndex(dtype), shape.length, ...shape];
    const address = session.send("tensor_create", words).number();
    const device = kind ? deviceName(kind, index) : session.device;
    return new Tensor(session, address, { shape, dtype, device });
  }

  /** @internal */
  static from(session: Session, data: Data, shape?: Shape, placement: Placement = {}): Tensor {
    const { dtype, device = session.device } = only("options", placement, ["dtype", "device"]);
    const values = valuesOf(data, dtype);
    return session.heap.scope(() => {
      const tensor = Tensor.zeros(session, shape ?? [values.array.length], values.dtype, device);
      tensor.write(values.array);
      return values.dtype === (dtype ?? values.dtype) ? tensor : tensor.to(placement);
    });
  }

  /** @internal Takes over a tensor that C made. One over another's storage is read-only. */
  static adopt(session: Session, address: number, storages?: Storage[]): Tensor {
    const reply = session.send("tensor_describe", [address]);
    reply.number();
    const device = readDevice(reply);
    const dtype = DTYPES[reply.number()] ?? "uint8";
    const description = { shape: reply.numbers(), dtype, device, readOnly: !!storages };
    return new Tensor(session, address, description, storages);
  }

  get [Symbol.toStringTag](): string {
    return "Tensor";
  }

  /** The number of elements. */
  get size(): number {
    return sizeOf(this.shape);
  }

  get byteLength(): number {
    return bytesFor(this.#description);
  }

  /** In elements. */
  get strides(): Shape {
    return this.#description.strides ?? packedStrides(this.shape);
  }

  #transfer(array: TypedArray, writes: boolean): void {
    this.session.transfer(this.session.admit("the tensor", this, "Tensor", writes), array);
  }

  /** @internal Room for the values. */
  newArray(): TypedArray {
    try {
      return new ARRAY_TYPES[this.dtype](this.size);
    } catch (cause) {
      throw new OutOfMemoryError(`no room for an array of ${this.byteLength} bytes`, { cause });
    }
  }

  /** Replaces the values, in row-major order. Floats are converted to the tensor's float type. */
  write(data: Data): this {
    const { dtype, array } = valuesOf(data, this.dtype);
    if (array.length !== this.size)
      throw new ShapeError(
        `data has ${array.length} values; expected ${this.size}, for [${this.shape.join(", ")}]`,
      );
    const { strides, readOnly } = this.#description;
    if (dtype === this.dtype && !strides && !readOnly) this.#transfer(array, true);
    else
      this.session.heap.scope(() => {
        this.copyFrom(Tensor.zeros(this.session, this.shape, dtype, this.device).write(array));
      });
    return this;
  }

  /** Replaces the values by those of a tensor of the same shape, on any device. */
  copyFrom(source: Tensor): this {
    this.session.op("tensorCopy", { source, destination: this });
    return this;
  }

  /** A packed copy. Float types convert to one another. */
  to(placement: Placement = {}): Tensor {
    const { dtype = this.dtype, device = this.device } = only("options", placement, [
      "dtype",
      "device",
    ]);
    const { session } = this;
    return session.heap.scope(() =>
      Tensor.zeros(session, this.shape, dtype, device).copyFrom(this),
    );
  }

  /** The values in row-major order, in a buffer of their own. */
  toArray(): TypedArray {
    if (this.#description.strides) return this.session.heap.scope(() => this.to().toArray());
    const array = this.newArray();
    this.#transfer(array, false);
    return array;
  }

  /** The same, after the asynchronous calls so far, and without blocking on a GPU. */
  toArrayAsync(): Promise<TypedArray> {
    return this.session.fetch(() => this.to({ device: "cpu" }));
  }

  /** The values of a tensor of any float type. */
  toFloat32Array(): Float32Array {
    return this.session.heap.scope(() =>
      (this.dtype === "float32" ? this : this.to({ dtype: "float32" })).toArray(),
    ) as Float32Array;
  }

  /** The value of a tensor that has one. */
  item(): number {
    if (this.size !== 1) throw new ShapeError(`the tensor has ${this.size} values; expected 1`);
    return (this.dtype.endsWith("16") ? this.toFloat32Array() : this.toArray())[0] ?? NaN;
  }

  /** Another handle over this memory, which it keeps alive. Offset and strides are in elements. */
  view(sizes: Shape, options: { offset?: number; strides?: Shape } = {}): Tensor {
    const { session } = this;
    const { offset = 0, strides: given } = only("options", options, ["offset", "strides"]);
    const shape = integers("shape", sizes);
    const packed = packedStrides(shape);
    const strides = given ? integers("strides", given) : packed;
    if (strides.length !== shape.length)
      throw new ShapeError(`there are ${strides.length} strides; expected ${shape.length}`);
    const { address, storages } = session.admit("the tensor", this, "Tensor").cell;
    const words = [integer("offset", offset), shape.length, ...shape, shape.length, ...strides];
    const view = session.send("tensor_view", [address, ...words]).number();
    const isPacked = strides.every((stride, axis) => stride === packed[axis]);
    const description = {
      ...this.#description,
      shape,
      strides: isPacked ? undefined : Object.freeze(strides),
    };
    return new Tensor(session, view, description, storages);
  }

  /** A view of a packed tensor in another shape, of which one size may be -1. */
  reshape(sizes: Shape): Tensor {
    const known = sizeOf(integers("shape", sizes).filter((size) => size !== -1));
    const shape = sizes.map((size) => (size === -1 ? Math.floor(this.size / known) : size));
    if (this.#description.strides)
      throw new ShapeError("the tensor isn't packed; reshape a copy from to()");
    if (sizeOf(shape) !== this.size || sizes.indexOf(-1) !== sizes.lastIndexOf(-1))
      throw new ShapeError(`shape is [${sizes.join(", ")}]; expected one of ${this.size} values`);
    return this.view(shape);
  }

  /** A view with two axes swapped. Negative axes count from the last. */
  transpose(first = -2, second = -1): Tensor {
    const rank = this.shape.length;
    const [a, b] = integers("axes", [first, second]).map((axis) => {
      if (axis < -rank || axis >= rank)
        throw new ShapeError(`there is no axis ${axis} in a tensor of rank ${rank}`);
      return (axis + rank) % rank;
    });
    const swap = (sizes: Shape): Shape =>
      sizes.map((size, axis) => sizes[(axis === a ? b : axis === b ? a : axis) ?? axis] ?? size);
    return this.view(swap(this.shape), { strides: swap(this.strides) });
  }
}
