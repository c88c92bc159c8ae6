/** Memory that handles share, and how many queued commands read and write it. */
export class Storage {
  cells = 0;
  readers = 0;
  writers = 0;
  readonly bytes: number;

  constructor(bytes: number) {
    this.bytes = bytes;
  }
}

/** A handle's C object. Apart from the handle, so that it can be freed once that is collected. */
export interface Cell {
  /** 0 until a queued command has made the object. */
  address: number;
  /** The command that frees it. */
  readonly destroy: string;
  readonly storages: Storage[];
  /** Queued commands that name it. The last of them frees a disposed cell. */
  users: number;
  disposed: boolean;
}
