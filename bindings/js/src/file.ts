import { bytesOf } from "./arrays.js";
import { Storage } from "./cell.js";
import { flag, only, refuse, tagOf, text } from "./checks.js";
import { FormatError } from "./errors.js";
import { Handle } from "./handle.js";
import { Int8Weight } from "./int8-weight.js";
import { FusedDense, Int8Linear } from "./layers.js";
import type { DenseOptions, Int8Options } from "./ops/index.js";
import { Checkpoint, Optimizer } from "./optimizer.js";
import type { Session } from "./session.js";
import { Tensor } from "./tensor.js";
import type { Placement, Shape } from "./tensor.js";
import type { Tree } from "./tree.js";
import type { Reply, Word } from "./wire.js";

/** An open safetensors file. What is loaded from it stays valid after it is disposed. */
export class QuaverFile extends Handle {
  #listing: { names: readonly string[]; metadata: Readonly<Record<string, string>> } | undefined;

  /** @internal */
  constructor(session: Session, storages: Storage[] = [new Storage(0)]) {
    super(session, 0, "file_close", storages);
  }

  /** @internal Reads a copy of the bytes. */
  static from(session: Session, source: Uint8Array | ArrayBuffer): QuaverFile {
    const isBuffer = tagOf(source).endsWith("ArrayBuffer");
    if (!isBuffer && !ArrayBuffer.isView(source))
      refuse("bytes", source, "a Uint8Array or an ArrayBuffer");
    const bytes = ArrayBuffer.isView(source) ? bytesOf(source) : new Uint8Array(source);
    return session.heap.scope(() => {
      const { cell } = Tensor.from(session, bytes, undefined, { device: "cpu" });
      const file = new QuaverFile(session, cell.storages);
      file.cell.address = session.send("file_borrow", [cell.address]).number();
      return file;
    });
  }

  get [Symbol.toStringTag](): string {
    return "QuaverFile";
  }

  #send(command: string, ...words: Word[]): Reply {
    return this.session.send(command, [
      this.session.admit("the file", this, "QuaverFile"),
      ...words,
    ]);
  }

  #list(): { names: readonly string[]; metadata: Readonly<Record<string, string>> } {
    if (this.#listing && !this.disposed) return this.#listing;
    const reply = this.#send("file_list");
    const names = Object.freeze(reply.list(() => reply.text()));
    const metadata = Object.fromEntries(reply.list(() => [reply.text(), reply.text()] as const));
    return (this.#listing = { names, metadata });
  }

  /** Of all tensors, sorted. */
  get names(): readonly string[] {
    return this.#list().names;
  }

  get metadata(): Readonly<Record<string, string>> {
    return this.#list().metadata;
  }

  /** `dtype` is safetensors' own name, such as "F32" or "I64". */
  describe(name: string): { dtype: string; byteLength: number; shape: Shape } {
    const reply = this.#send("file_describe", text("name", name));
    return { dtype: reply.text(), byteLength: reply.number(), shape: reply.numbers() };
  }

  #view(name: string, asBytes: boolean): Tensor {
    const address = this.#send("file_view", text("name", name), Number(asBytes)).number();
    return Tensor.adopt(this.session, address, this.cell.storages);
  }

  /** A read-only host tensor over the file's memory, all of which it keeps alive. */
  view(name: string): Tensor {
    return this.#view(name, false);
  }

  /** A writable copy, on the runtime's device by default. */
  tensor(name: string, placement: Placement = {}): Tensor {
    return this.session.heap.scope(() =>
      this.view(name).to({ device: this.session.device, ...placement }),
    );
  }

  /** A copy of the bytes of a tensor of any element type. */
  bytes(name: string): Uint8Array {
    return this.session.heap.scope(() => this.#view(name, true).toArray()) as Uint8Array;
  }

  /** The float layer of `name`.weight and, if it is there, `name`.bias. */
  fusedDense(name: string, options?: DenseOptions): FusedDense {
    const prefix = text("name", name) && `${name}.`;
    return this.session.heap.scope(() => {
      if (this.names.includes(`${prefix}SCB`))
        throw new FormatError(`"${name}" is an int8 layer; load it with int8Linear`);
      const bias = this.names.includes(`${prefix}bias`) ? this.tensor(`${prefix}bias`) : null;
      return new FusedDense(this.tensor(`${prefix}weight`), bias, options);
    });
  }

  /** An int8 layer, with its saved options under any given ones. On a CPU it keeps the file's memory. */
  int8Linear(name: string, options: Int8Options = {}): Int8Linear {
    const { session } = this;
    return session.heap.scope(() => {
      const reply = this.#send("file_load_int8_layer", text("name", name));
      const weight = Int8Weight.adopt(
        session,
        reply.number(),
        session.device === "cpu" ? this.cell.storages : undefined,
      );
      const biasAddress = reply.number();
      const bias = biasAddress ? Tensor.adopt(session, biasAddress) : null;
      return new Int8Linear(weight, bias, {
        ...session.table.read("qv_int8_options", reply),
        ...options,
      });
    });
  }

  /** Resumes the saved optimizer of these parameters, which have the names that they had then. */
  optimizer(params: Tree, options: { offload?: boolean } = {}): Optimizer {
    const offload = Number(
      flag("options.offload", only("options", options, ["offload"]).offload ?? false),
    );
    const stepOptions = this.session.table.read(
      "qv_step_options",
      this.#send("file_load_step_options"),
    );
    const checkpoint = new Checkpoint((name, param) =>
      this.#send(
        "file_load_optimizer_state",
        text("a parameter's name", name),
        offload,
        this.session.admit(`params.${name}`, param, "Tensor"),
      ),
    );
    return new Optimizer(params, checkpoint, { stepOptions });
  }
}
