/** The lifetimes of a runtime's handles: disposal, scopes and garbage collection. */
import type { Cell, Storage } from "./cell.js";
import type { Channel } from "./channel.js";
import { refuse, tagOf } from "./checks.js";
import { cellOf, Handle } from "./handle.js";
import type { Engine } from "./wire.js";

/** Adds every object that `value` leads to through arrays, maps, sets and public fields. */
function gather(value: unknown, found: Set<unknown>): Set<unknown> {
  if (typeof value !== "object" || !value || ArrayBuffer.isView(value) || found.has(value))
    return found;
  found.add(value);
  if (value instanceof Handle) return found;
  const parts =
    value instanceof Map || value instanceof Set ? value.values() : Object.values(value);
  for (const part of parts) gather(part, found);
  return found;
}

export class Heap {
  bytes = 0;
  readonly cells = new Set<Cell>();
  readonly #scopes: Set<Handle>[] = [];
  readonly #engine: Engine;
  readonly #channel: Channel;
  readonly #collected = new FinalizationRegistry<Cell>((cell) => {
    this.dispose(cell);
  });

  constructor(engine: Engine, channel: Channel) {
    this.#engine = engine;
    this.#channel = channel;
  }

  adopt(handle: Handle, storages: Storage[]): void {
    const cell = cellOf(handle);
    this.cells.add(cell);
    this.share(cell, storages);
    this.#collected.register(handle, cell, cell);
    this.#scopes.at(-1)?.add(handle);
  }

  /** Notes that the cell's C object keeps these alive. */
  share(cell: Cell, storages: Storage[]): void {
    for (const storage of storages) {
      cell.storages.push(storage);
      if (storage.cells++ === 0) this.#grow(storage.bytes);
    }
  }

  #grow(bytes: number): void {
    this.bytes += bytes;
    this.#engine.countMemory?.(bytes);
  }

  dispose(cell: Cell): void {
    cell.disposed = true;
    this.sweep(cell);
  }

  clear(): void {
    for (const cell of this.cells) this.dispose(cell);
  }

  /** Frees the cell if it is disposed and no queued command needs it. */
  sweep(cell: Cell): void {
    if (!cell.disposed || cell.users || !this.cells.delete(cell)) return;
    this.#collected.unregister(cell);
    this.#channel.destroy(cell.kind, cell.address);
    for (const storage of cell.storages) if (--storage.cells === 0) this.#grow(-storage.bytes);
  }

  /** Runs `work`, and disposes the handles that it made, except those in its result. */
  sift<T>(work: () => T): [result: T, kept: Handle[]] {
    const made = new Set<Handle>();
    const kept: Handle[] = [];
    this.#scopes.push(made);
    try {
      const result = work();
      if (tagOf(result) === "Promise")
        refuse("the function's result", result, "none: it must not be asynchronous");
      for (const each of made.size ? gather(result, new Set()) : [])
        if (made.delete(each as Handle)) kept.push(each as Handle);
      return [result, kept];
    } finally {
      this.#scopes.pop();
      for (const handle of made) handle.dispose();
    }
  }

  /** The same, and an enclosing scope takes over what is kept. */
  scope<T>(work: () => T): T {
    const [result, kept] = this.sift(work);
    for (const handle of kept) this.#scopes.at(-1)?.add(handle);
    return result;
  }

  keep<T>(value: T): T {
    for (const each of gather(value, new Set()))
      for (const scope of this.#scopes) scope.delete(each as Handle);
    return value;
  }
}
