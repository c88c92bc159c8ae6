import { only, record, refuse, text } from "./checks.js";
import { BusyError } from "./errors.js";
import { Handle } from "./handle.js";
import { Int8Weight } from "./int8-weight.js";
import { Int8Linear } from "./layers.js";
import { Optimizer } from "./optimizer.js";
import type { Session } from "./session.js";
import { Tensor } from "./tensor.js";
import { flatten } from "./tree.js";
import type { Tree } from "./tree.js";
import type { Word } from "./wire.js";

export interface SaveOptions {
  /** Its state is stored under the names that it has for its parameters. */
  optimizer?: Optimizer;
  metadata?: Record<string, string>;
}

type Stored = Tensor | Int8Weight | Int8Linear;

function isStored(node: unknown): node is Stored {
  return node instanceof Tensor || node instanceof Int8Weight || node instanceof Int8Linear;
}

/** Lists a file's contents at once, and reads their values when it writes. Use it in a scope. */
export class Writer extends Handle {
  constructor(session: Session, contents: Tree, options: SaveOptions = {}) {
    super(session, session.send("writer_create").number(), "writer_destroy", []);
    const { optimizer, metadata = {} } = only("options", options, ["optimizer", "metadata"]);
    for (const [key, value] of Object.entries(record("options.metadata", metadata)))
      this.#list(
        "set_metadata",
        text("a metadata key", key),
        text(`options.metadata.${key}`, value),
      );
    const leaves = flatten("contents", contents, isStored);
    // A mistyped field or a class that shows no tensors would replace a good file by an empty one.
    if (!leaves.length && (!contents || Object.getPrototypeOf(contents) !== Object.prototype))
      refuse("contents", contents, "something that holds a tensor, or {} for none");
    for (const { name, value } of leaves) this.#add(text("a name", name), value);
    if (optimizer) this.#addOptimizer(optimizer);
  }

  get [Symbol.toStringTag](): string {
    return "Writer";
  }

  #list(command: string, ...words: Word[]): void {
    const plain = words.map((word) => {
      if (typeof word !== "object") return word;
      if (!word.cell.address)
        throw new BusyError(`${word.name} is still being made; await that first`);
      this.session.heap.share(this.cell, word.cell.storages);
      return word.cell.address;
    });
    this.session.send(`writer_${command}`, [this.cell.address, ...plain]);
  }

  #add(name: string, value: Stored): void {
    const { session } = this;
    const place = `contents.${name}`;
    if (value instanceof Tensor) {
      this.#list("add", name, session.admit(place, value, "Tensor"));
      return;
    }
    const { weight, bias, options } = value instanceof Int8Linear ? value : new Int8Linear(value);
    this.#list(
      "add_int8_layer",
      name,
      session.admit(`${place}.weight`, weight, "Int8Weight"),
      bias ? session.admit(`${place}.bias`, bias, "Tensor") : 0,
      ...session.table.struct("qv_int8_options", `${place}.options`, options),
    );
  }

  #addOptimizer(optimizer: unknown): void {
    if (!(optimizer instanceof Optimizer)) refuse("options.optimizer", optimizer, "an Optimizer");
    const { table } = this.session;
    for (const { name, entry } of optimizer.slots())
      this.#list(
        "add_optimizer_state",
        text("a parameter's name", name),
        ...table.struct("qv_optimizer_entry", name, entry),
      );
    this.#list(
      "add_step_options",
      ...table.struct("qv_step_options", "stepOptions", optimizer.stepOptions),
    );
  }

  #finish(command: string, destination: Word): void {
    this.session.submit(command, [
      this.session.admit("a tensor to save", this, "Writer"),
      destination,
    ]);
  }

  /** The file's bytes. */
  toTensor(): Tensor {
    const { session } = this;
    const bytes = session.send("writer_measure", [this.cell.address]).number();
    const buffer = Tensor.zeros(session, [bytes], "uint8", "cpu");
    this.#finish("writer_fill", session.admit("the buffer", buffer, "Tensor", true));
    return buffer;
  }

  save(path: string): void {
    this.#finish("writer_save", path);
  }
}
