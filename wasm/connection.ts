/** Starting a worker, and the two ends of its messages, in browsers and in Node. */
import type { Worker as NodeWorker } from "node:worker_threads";

import { messageOf, nodeBuiltin, pathOrUrl } from "./host.js";

/** Where the package's worker.js is, or a function that starts a worker on it. */
export type WorkerSource = URL | string | (() => { terminate(): unknown });

export interface Connection<Message> {
  postMessage(message: Message, transfer?: ArrayBuffer[]): void;
  terminate(): unknown;
  /** Between these a reply is awaited, which keeps the worker alive, and Node's process. */
  ref?(): void;
  unref?(): void;
}

export interface Listener<Reply> {
  receive: (reply: Reply) => void;
  stopped: (cause: string) => void;
}

/** A worker's own end. */
export interface Port<Message, Reply> {
  onmessage: ((event: { data: Message }) => void) | null;
  postMessage(reply: Reply, transfer?: ArrayBuffer[]): void;
}

export function ownPort<Message, Reply>(): Port<Message, Reply> {
  const port: unknown = nodeBuiltin?.("node:worker_threads").parentPort ?? globalThis;
  return port as Port<Message, Reply>;
}

const blobUrls = new Map<string, string>();

function blobUrlOf(script: string): string {
  const url =
    blobUrls.get(script) ?? URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  blobUrls.set(script, url);
  return url;
}

/** Bundlers try to follow a bare `new Worker(…)`, and warn or fail if they can't. */
function start(script: string, given: WorkerSource | undefined): Worker | NodeWorker {
  if (typeof given === "function") {
    const made = given() as Partial<Worker> | undefined;
    if (!made?.postMessage) throw new Error("the function options.worker didn't return a Worker");
    return made as Worker;
  }
  if (nodeBuiltin) {
    const threads = nodeBuiltin("node:worker_threads");
    return new threads.Worker(given ? pathOrUrl(given) : script, { eval: !given, execArgv: [] });
  }
  if (typeof Worker !== "function") throw new Error("no worker can be started from here");
  const Start = Reflect.get(globalThis, "Worker");
  return given ? new Start(given, { type: "module" }) : new Start(blobUrlOf(script));
}

/** Firefox collects a worker that only its own promises refer to, even while it owes a reply. */
const awaited = new Set<Worker>();

/** Runs the text `script` in a new worker, unless the user has `given` another way to start one. */
export function connect<Message, Reply>(
  script: string,
  given: WorkerSource | undefined,
  { receive, stopped }: Listener<Reply>,
): Connection<Message> {
  const worker = start(script, given);
  if ("on" in worker)
    return worker
      .on("message", receive)
      .on("error", (error) => {
        stopped(messageOf(error));
      })
      .on("exit", () => {
        stopped("its thread ended");
      });
  worker.onmessage = ({ data }: MessageEvent<Reply>) => {
    receive(data);
  };
  worker.onerror = (event) => {
    event.preventDefault();
    const unloaded = given
      ? "its script didn't load"
      : "it didn't load: a Content-Security-Policy must allow worker-src blob:, or give options.worker";
    stopped(event.message || unloaded);
  };
  const own = worker as Connection<Message>; // Bun's web workers have `ref` and `unref` too
  return {
    postMessage: own.postMessage.bind(own),
    terminate: own.terminate.bind(own),
    ref() {
      awaited.add(worker);
      own.ref?.();
    },
    unref() {
      awaited.delete(worker);
      own.unref?.();
    },
  };
}
