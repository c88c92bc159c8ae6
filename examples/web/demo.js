/** scripts/demo --web runs this. */
import { existsSync } from "node:fs";
import { parseArgs } from "node:util";

import { servePage } from "./server.js";

try {
  const { port, model } = parseArgs({
    options: { port: { type: "string", default: "8080" }, model: { type: "string" } },
  }).values;
  if (!/^\d+$/.test(port) || Number(port) > 65535)
    throw new Error(`--port is ${port}; expected a number up to 65535`);
  if (model && !existsSync(model)) throw new Error(`--model is ${model}, which is no folder`);
  const { url } = await servePage({ port: Number(port), modelFolder: model });
  console.log(`Open ${url} in a browser. Ctrl-C stops the server.`);
} catch (error) {
  console.error(`error: ${/** @type {Error} */ (error).message}`);
  process.exitCode = 1;
}
