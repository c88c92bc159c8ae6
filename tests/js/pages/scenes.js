// What browser.test.js runs in a page, beyond the suite.
import { init, Int8Linear } from "../support/quaver.js";
import { randomTensor } from "../support/reference.js";

let worker;

export function inWorker(module, name, ...args) {
  worker ??= new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) =>
      data.failure ? reject(new Error(data.failure)) : resolve(data.result);
    worker.postMessage({ module, name, args });
  });
}

/** A layer's output and the runtime's info, or else the failure. */
export async function forward(options) {
  try {
    const qv = await init(options);
    const layer = Int8Linear.fromFloat(randomTensor(qv, [256, 512], 1));
    const y = Array.from(layer.forward(randomTensor(qv, [32, 512], 2)).toArray());
    const info = qv.info();
    qv.dispose();
    return { ...info, y };
  } catch ({ name, message, url }) {
    return { name, message, url };
  }
}

/** As a phone does, refuses to reserve much shared memory. */
export async function forwardOnPhone(mostPages) {
  const { Memory } = WebAssembly;
  WebAssembly.Memory = function (limits) {
    if (limits.shared && limits.maximum > mostPages) throw new RangeError("Out of memory");
    return new Memory(limits);
  };
  try {
    return await forward({ engine: "wasm", threads: 2 });
  } finally {
    WebAssembly.Memory = Memory;
  }
}

export async function relu(input) {
  return (await init({ threads: 1 })).activate(input, "relu").toArray();
}

export async function reluInWorker() {
  const input = Float32Array.of(-1, 2, -3, 4);
  return [[...(await inWorker(import.meta.url, "relu", input))], [...input]];
}

export async function refusals() {
  const qv = await init();
  const attempts = [qv.save("model", {}), qv.open("model"), init({ engine: "native" })];
  return Promise.all(attempts.map((attempt) => attempt.catch((error) => error.name)));
}
