/** A worker's script: it joins the pool, or makes the calls that it is sent. */
import { instantiate, messageOf, nodeBuiltin } from "./instance.js";
import type { WasmExports, WorkerCall, WorkerReply, WorkerSetup } from "./instance.js";

interface Port {
  onmessage: ((event: MessageEvent<WorkerSetup | WorkerCall>) => void) | null;
  postMessage(reply: WorkerReply): void;
}

const port = (nodeBuiltin?.("node:worker_threads").parentPort ?? globalThis) as unknown as Port;
let wasm: WasmExports;

async function answer(message: WorkerSetup | WorkerCall): Promise<void> {
  if ("name" in message) {
    const call = wasm[message.name] as (argument: number) => number;
    port.postMessage({ result: call(message.argument) });
    return;
  }
  wasm = await instantiate(message.module, message.memory);
  wasm._emscripten_stack_restore(message.stackTop);
  wasm.__wasm_init_tls(message.stackTop);
  port.postMessage({ result: 0 });
  if (message.serves) wasm.qv_wasm_serve();
}

port.onmessage = ({ data }) => {
  answer(data).catch((error: unknown) => {
    port.postMessage({ failure: messageOf(error) });
  });
};
