/** What the loading thread and the workers share: instantiation, and the messages between them. */

/** The exports that the loader itself uses. The C API's functions are there too, by their names. */
export interface WasmExports {
  readonly [name: string]: unknown;
  malloc(bytes: number): number;
  free(address: number): void;
  qv_version(): number;
  qv_wasm_count_threads(lent: number): void;
  qv_wasm_serve(): void;
  _initialize(): void;
  _emscripten_stack_restore(top: number): void;
  __wasm_init_tls(address: number): void;
}

/** A worker's first message. It answers once it is ready. */
export interface WorkerSetup {
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
  /** Its stack lies below this address, and its thread-local variables above. */
  stackTop: number;
  /** Whether it joins the pool for good, or waits for calls. */
  serves: boolean;
}

export interface WorkerCall {
  name: string;
  argument: number;
}

export type WorkerReply = { result: number } | { failure: string };

/** Gives Node's modules; undefined in a browser. Unlike an import, bundlers leave this alone. */
export const nodeBuiltin: NodeJS.Process["getBuiltinModule"] | undefined =
  typeof process === "object" ? (process as Partial<NodeJS.Process>).getBuiltinModule : undefined;

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export async function instantiate(
  module: WebAssembly.Module,
  memory: WebAssembly.Memory,
): Promise<WasmExports> {
  const instance = await WebAssembly.instantiate(module, { env: { memory } });
  return instance.exports as WasmExports;
}
