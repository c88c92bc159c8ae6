/** Calls the workbench in its worker. */
import type { News, Workbench } from "./workbench.js";

export interface Request {
  id: number;
  method: keyof Workbench;
  args: unknown[];
}

type Outcome = { result: unknown } | { failure: string };
export type Reply = { news: News } | ({ id: number } & Outcome);

export type Call = <Method extends keyof Workbench>(
  method: Method,
  ...args: Parameters<Workbench[Method]>
) => Promise<Awaited<ReturnType<Workbench[Method]>>>;

export function startWorker(hear: (news: News) => void): Call {
  const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });
  const waiting = new Map<number, (outcome: Outcome) => void>();
  const crash = new Promise<Outcome>((resolve) => {
    worker.onerror = (event) => {
      resolve({ failure: `the worker stopped: ${event.message || "its script didn't load"}` });
    };
  });
  worker.onmessage = ({ data }: MessageEvent<Reply>) => {
    if ("news" in data) hear(data.news);
    else waiting.get(data.id)?.(data);
  };

  let calls = 0;
  return async (method, ...args): Promise<never> => {
    const id = calls++;
    const answered = new Promise<Outcome>((resolve) => waiting.set(id, resolve));
    worker.postMessage({ id, method, args } satisfies Request);
    const outcome = await Promise.race([answered, crash]);
    waiting.delete(id);
    if ("failure" in outcome) throw new Error(outcome.failure);
    return outcome.result as never;
  };
}
