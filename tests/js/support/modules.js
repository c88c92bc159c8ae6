import { readFileSync } from "node:fs";

import { root } from "./project.js";

const module = readFileSync(`${root}/dist/js/wasm/quaver.wasm`);
const { version } = JSON.parse(readFileSync(`${root}/package.json`));
const other = version.replace(/\d/g, "9");

/** What may be found where the module should be, each with the cause that its error must name. */
export const wrongModules = [
  [{ type: "text/html", body: "<!doctype html><title>App</title>" }, /HTML page/],
  [{ body: module.subarray(0, 5000) }, /truncated/],
  [
    { body: Buffer.from(module.toString("latin1").replaceAll(version, other), "latin1") },
    new RegExp(`from Quaver ${other}`),
  ],
  [{ body: Buffer.from("\0asm\x01\0\0\0") }, /another module/],
];
