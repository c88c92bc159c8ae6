import { Storage } from "./cell.js";
import { Handle } from "./handle.js";
import { readDevice } from "./names.js";
import type { Device, FloatDType } from "./names.js";
import type { Session } from "./session.js";
import { Tensor } from "./tensor.js";

function bytesFor([rows, columns]: readonly [number, number]): number {
  return rows * (columns + Float32Array.BYTES_PER_ELEMENT);
}

/** An immutable [N, K] matrix of int8 codes with a scale a row: W = codes * scale / 127. */
export class Int8Weight extends Handle {
  readonly shape: readonly [outFeatures: number, inFeatures: number];
  readonly device: Device;

  /** @internal */
  constructor(
    session: Session,
    address: number,
    shape: [number, number],
    device: Device,
    storages?: Storage[],
  ) {
    super(session, address, "int8_weight_destroy", storages ?? [new Storage(bytesFor(shape))]);
    this.shape = Object.freeze(shape);
    this.device = device;
  }

  /** @internal Takes over a weight that C made. */
  static adopt(session: Session, address: number, storages?: Storage[]): Int8Weight {
    const reply = session.send("int8_weight_describe", [address]);
    const device = readDevice(reply);
    return new Int8Weight(session, address, [reply.number(), reply.number()], device, storages);
  }

  get [Symbol.toStringTag](): string {
    return "Int8Weight";
  }

  get byteLength(): number {
    return bytesFor(this.shape);
  }

  /** Copies of the row-major codes and the scales. */
  export(): { codes: Tensor; scales: Tensor } {
    const { session, shape, device } = this;
    return session.heap.scope(() => {
      const codes = Tensor.zeros(session, shape, "int8", device);
      const scales = Tensor.zeros(session, [shape[0]], "float32", device);
      session.op("int8WeightExport", { weight: this, codes, scales });
      return { codes, scales };
    });
  }

  /** The float matrix that the weight stands for. */
  dequantize(dtype: FloatDType = "float32"): Tensor {
    return this.session.heap.scope(() => {
      const matrix = Tensor.zeros(this.session, this.shape, dtype, this.device);
      this.session.op("int8WeightDequantize", { weight: this, matrix });
      return matrix;
    });
  }
}
