import { readFileSync } from "node:fs";

import { root } from "./project.js";

/** The manual's programs, each with the output that its "// prints" comments promise. */
export const examples = Array.from(
  readFileSync(`${root}/docs/javascript.md`, "utf8").matchAll(/^```js\n(.*?)^```/gms),
  ([, source]) => ({
    source,
    prints: Array.from(source.matchAll(/\/\/ prints (.*)/g), ([, line]) => line).join("\n"),
  }),
);
