/** A runtime's commands: run at once, or queued behind one another for another thread. */
import { bytesOf } from "./arrays.js";
import type { Cell } from "./cell.js";
import { Channel } from "./channel.js";
import { refuse, show, tagOf } from "./checks.js";
import { BusyError, DeviceError, DisposedError, DTypeError } from "./errors.js";
import { Handle } from "./handle.js";
import { Heap } from "./heap.js";
import { readDevice } from "./names.js";
import type { Device, TypedArray } from "./names.js";
import { Table } from "./table.js";
import type { Values } from "./table.js";
import type { Access, Engine, Reply, Word } from "./wire.js";

interface Command {
  name: string;
  words: Word[];
  accesses: Access[];
  /** Gets the address that the command gives. */
  made: Cell | undefined;
}

/** Closes the sessions that were collected without `dispose`, so neither part may lead to one. */
const abandoned = new FinalizationRegistry<[Heap, Channel]>(([heap, channel]) => {
  heap.clear();
  channel.close();
});

function isAccess(word: Word): word is Access {
  return typeof word === "object";
}

function mark(accesses: Access[], change: number): void {
  for (const { cell, writes } of accesses) {
    cell.users += change;
    for (const storage of cell.storages) storage[writes ? "writers" : "readers"] += change;
  }
}

function checkIdle({ cell, writes, name }: Access): void {
  if (cell.storages.some(({ readers, writers }) => writers || (writes && readers)))
    throw new BusyError(`${name} is in use by an asynchronous call; await that first`);
}

export class Session {
  readonly engine: Engine;
  readonly version: string;
  readonly device: Device;
  readonly table: Table;
  readonly heap: Heap;
  disposed = false;
  readonly #channel: Channel;
  #recording: Command[] | undefined;
  #queue: Promise<unknown> = Promise.resolve();
  #tasks = 0;

  constructor(engine: Engine, contextOptions: Word[]) {
    this.engine = engine;
    this.#channel = new Channel(engine, contextOptions);
    const [version, table] = this.#channel.open();
    this.version = version;
    this.table = new Table(table, this.admit.bind(this));
    this.heap = new Heap(engine, this.#channel);
    abandoned.register(this, [this.heap, this.#channel], this);
    this.device = readDevice(this.send("context_describe"));
  }

  /** Checks that `value` is a live handle of this runtime, for a command that uses its values. */
  admit(name: string, value: unknown, kind: string, writes = false): Access {
    if (!(value instanceof Handle) || tagOf(value) !== kind)
      throw new DTypeError(`${name} is ${show(value)}; expected the type ${kind}`);
    if (value.disposed) throw new DisposedError(`${name} was disposed`);
    if (value.session !== this) throw new DeviceError(`${name} belongs to another runtime`);
    return { cell: value.cell, writes, name };
  }

  #checkOpen(): void {
    if (this.disposed) throw new DisposedError("the runtime was disposed");
  }

  /** Runs a command now. */
  send(name: string, words: Word[] = [], payload?: Uint8Array): Reply {
    this.#checkReady(words);
    return this.#channel.send(name, words, payload);
  }

  #checkReady(words: Word[]): void {
    this.#checkOpen();
    if (this.#tasks) words.filter(isAccess).forEach(checkIdle);
  }

  /** Moves all the bytes of a packed tensor now: in if the access writes, else out. */
  transfer(tensor: Access, array: TypedArray): void {
    this.#checkReady([tensor]);
    this.#transfer(tensor.cell, bytesOf(array), tensor.writes);
  }

  #transfer({ address }: Cell, bytes: Uint8Array, writes: boolean): void {
    if (!this.engine.view) {
      this.#channel.send(writes ? "tensor_write" : "tensor_read", [address], bytes);
      return;
    }
    const data = this.#channel.send("tensor_describe", [address]).number();
    const memory = this.engine.view(data, bytes.length);
    if (writes) memory.set(bytes);
    else bytes.set(memory);
  }

  /** Runs a command now or, inside `background`, later. It may fill in a handle that it makes. */
  submit(name: string, words: Word[], made?: Handle): void {
    if (this.#recording) {
      const accesses = words.filter(isAccess);
      if (made) accesses.push({ cell: made.cell, writes: true, name });
      mark(accesses, 1);
      this.#recording.push({ name, words, accesses, made: made?.cell });
      return;
    }
    const reply = this.send(name, words);
    if (made) made.cell.address = reply.number();
  }

  /** Submits an op of the table, with its arguments by name. */
  op(name: string, values: Values): void {
    this.submit("op", this.table.op(name, values));
  }

  /** Runs `work` now, as a scope, but the commands that it submits later and elsewhere. */
  async background<T>(work: () => T): Promise<T> {
    this.#checkOpen();
    if (this.#recording) refuse("an asynchronous call", "nested", "the synchronous form");
    const commands: Command[] = (this.#recording = []);
    let kept: Handle[] = [];
    this.#tasks++;
    try {
      let result: T;
      try {
        [result, kept] = this.heap.sift(work);
        if (this.device !== "cpu") this.submit("context_synchronize", []);
      } finally {
        this.#recording = undefined;
      }
      const task = this.#queue.then(() => this.#drain(commands));
      this.#queue = task.catch(() => undefined);
      await task;
      return result;
    } catch (error) {
      for (const command of commands) this.#release(command);
      for (const handle of kept) handle.dispose();
      throw error;
    } finally {
      this.#tasks--;
      this.#closeIfDone();
    }
  }

  /** Reads the tensor that `work` makes in the background, also if the runtime is disposed first. */
  async fetch(work: () => Handle & { newArray(): TypedArray }): Promise<TypedArray> {
    const held: Cell[] = [];
    this.#tasks++;
    try {
      const tensor = await this.background(() => {
        const made = work();
        made.cell.users++;
        held.push(made.cell);
        return made;
      });
      const array = tensor.newArray();
      this.#transfer(tensor.cell, bytesOf(array), false);
      return array;
    } finally {
      for (const cell of held) {
        cell.users--;
        this.heap.dispose(cell);
      }
      this.#tasks--;
      this.#closeIfDone();
    }
  }

  async #drain(commands: Command[]): Promise<void> {
    for (const command of commands) {
      const reply = await this.#channel.sendAsync(command.name, command.words);
      if (command.made) command.made.address = reply.number();
      this.#release(command);
    }
  }

  #release(command: Command): void {
    const accesses = command.accesses.splice(0);
    mark(accesses, -1);
    for (const { cell } of accesses) this.heap.sweep(cell);
  }

  /** Queued commands still run, and the last of them closes the engine. */
  dispose(): void {
    if (this.disposed) return;
    this.disposed = true;
    abandoned.unregister(this);
    this.heap.clear();
    this.#closeIfDone();
  }

  #closeIfDone(): void {
    if (this.disposed && !this.#tasks) this.#channel.close();
  }
}
