import { readFileSync } from "node:fs";

import { root } from "./project.js";

export const PAGES = ["README.md", "docs/javascript.md"];

/** A page's programs, each with the output that its "// prints" comments promise. */
export function examplesOf(page) {
  const blocks = readFileSync(`${root}/${page}`, "utf8").matchAll(/^```js\n(.*?)^```/gms);
  return Array.from(blocks, ([, source]) => ({
    source,
    prints: Array.from(source.matchAll(/\/\/ prints (.*)/g), ([, line]) => line).join("\n"),
  }));
}
