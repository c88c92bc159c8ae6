/// <reference lib="esnext.disposable" preserve="true" />
import type { Cell, Storage } from "./cell.js";
import type { Session } from "./session.js";

// Compilers that lower `using` look for this symbol where the engine has none.
(Symbol as { dispose?: symbol }).dispose ??= Symbol.for("Symbol.dispose");

export abstract class Resource implements Disposable {
  /** Frees what this holds. Calling it again does nothing. */
  abstract dispose(): void;

  [Symbol.dispose](): void {
    this.dispose();
  }
}

/** An object of the C library. One that is never disposed is freed after garbage collection. */
export abstract class Handle extends Resource {
  readonly #session: Session;
  readonly #cell: Cell;
  abstract get [Symbol.toStringTag](): string;

  /** @internal */
  constructor(session: Session, address: number, destroy: string, storages: Storage[]) {
    super();
    this.#session = session;
    this.#cell = { address, destroy, storages: [], users: 0, disposed: false };
    session.heap.adopt(this, storages);
  }

  /** @internal */
  get session(): Session {
    return this.#session;
  }

  /** @internal */
  get cell(): Cell {
    return this.#cell;
  }

  get disposed(): boolean {
    return this.#cell.disposed;
  }

  dispose(): void {
    this.#session.heap.dispose(this.#cell);
  }
}
