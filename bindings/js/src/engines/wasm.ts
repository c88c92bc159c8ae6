import { loadModule, WasmLoadError } from "../../../../wasm/loader.js";
import type { WasmModule } from "../../../../wasm/loader.js";
import { ArgumentError, LoadError, OutOfMemoryError } from "../errors.js";
import { VERSION } from "../names.js";
import { REPLY_WORDS } from "../wire.js";
import type { Engine } from "../wire.js";
import type { WasmOptions } from "../init-options.js";

/** A qv_js_message is eight 32-bit words; its request and reply follow it in one block. */
const HEADER_WORDS = 8;
const FINISHED = 6;
const HEADER_BYTES = HEADER_WORDS * 4;
/** Blocks start this large, so that disposing needs no memory when there is none. */
const LEAST_BLOCK_BYTES = HEADER_BYTES + 4 * REPLY_WORDS * 8;

interface Block {
  address: number;
  bytes: number;
}

/** Gives the event loop a turn, which a resolved promise wouldn't. */
function nextTurn(): Promise<void> {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = (): void => {
      port1.close();
      resolve();
    };
    port2.postMessage(0);
  });
}

class WasmEngine implements Engine {
  readonly name = "wasm";
  readonly note: string | undefined;
  readonly #module: WasmModule;
  readonly #blocks: { direct: Block; queued: Block };
  #hasWorker: boolean | undefined;
  #workerBusy = false;

  constructor(module: WasmModule) {
    this.#module = module;
    this.note = module.whyFewerThreads;
    this.#blocks = {
      direct: this.#allocate(LEAST_BLOCK_BYTES),
      queued: this.#allocate(LEAST_BLOCK_BYTES),
    };
  }

  #allocate(bytes: number): Block {
    const address = this.#module.exports.malloc(bytes) >>> 0;
    if (!address)
      throw new OutOfMemoryError(`out of memory: can't allocate ${bytes} bytes for a call`);
    return { address, bytes };
  }

  /** Puts a message in a block, and gives its address. */
  #write(which: "direct" | "queued", request: Float64Array, reply: Float64Array): number {
    const bytes = HEADER_BYTES + request.byteLength + reply.byteLength;
    const old = this.#blocks[which];
    if (bytes > old.bytes) {
      this.#blocks[which] = this.#allocate(bytes);
      this.#module.exports.free(old.address);
    }
    const { address } = this.#blocks[which];
    const start = address + HEADER_BYTES;
    const header = [start, request.length, start + request.byteLength, reply.length, 0, 0, 0, 0];
    const { buffer } = this.#module.memory;
    new Uint32Array(buffer, address, HEADER_WORDS).set(header);
    new Float64Array(buffer, start, request.length).set(request);
    return address;
  }

  #read(address: number, request: Float64Array, reply: Float64Array, length: number): number {
    const start = address + HEADER_BYTES + request.byteLength;
    reply.set(new Float64Array(this.#module.memory.buffer, start, Math.min(length, reply.length)));
    return length;
  }

  /** The module admits one thread at a time, so a direct call waits out the worker's command. */
  #awaitWorker(): void {
    const { memory } = this.#module;
    const header = new Int32Array(memory.buffer, this.#blocks.queued.address, HEADER_WORDS);
    const mayBlock = !("document" in globalThis);
    while (!Atomics.load(header, FINISHED)) if (mayBlock) Atomics.wait(header, FINISHED, 0, 0.2);
    memory.grow(0); // until then, this thread may not see that the worker has grown it
    this.#workerBusy = false;
  }

  call(request: Float64Array, reply: Float64Array): number {
    if (this.#workerBusy) this.#awaitWorker();
    const answer = this.#module.exports.qv_js_call as (message: number) => number;
    const address = this.#write("direct", request, reply);
    return this.#read(address, request, reply, answer(address));
  }

  async callAsync(request: Float64Array, reply: Float64Array): Promise<number> {
    const { runOnWorker } = this.#module;
    // Starting the worker needs this thread's event loop, so nobody may wait for it until it is up.
    // Its first command is the description, which is safe beside any other.
    this.#hasWorker ??= await runOnWorker?.(
      "qv_js_call",
      this.#write("queued", Float64Array.of(0, 0), reply),
    ).then(
      () => true,
      () => false,
    );
    if (!runOnWorker || !this.#hasWorker) {
      await nextTurn();
      return this.call(request, reply);
    }
    const address = this.#write("queued", request, reply);
    this.#workerBusy = true;
    try {
      return this.#read(address, request, reply, await runOnWorker("qv_js_call", address));
    } finally {
      this.#workerBusy = false;
    }
  }

  view(address: number, bytes: number): Uint8Array {
    return new Uint8Array(this.#module.memory.buffer, address, bytes);
  }

  close(): void {
    this.#module.close();
  }
}

export async function openWasm(threads: number | undefined, options: WasmOptions): Promise<Engine> {
  try {
    return new WasmEngine(await loadModule({ ...options, threads, version: VERSION }));
  } catch (error) {
    if (error instanceof WasmLoadError) throw new LoadError(error.url, error);
    throw error instanceof RangeError ? new ArgumentError(error.message) : error;
  }
}
