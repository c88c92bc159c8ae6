// node run-legs.js FOLDER: from FOLDER/start.safetensors, writes the results of leg.js beside it.
import { readFileSync, writeFileSync } from "node:fs";

import { launch } from "../js/support/browser.js";
import { openPage } from "../js/support/page.js";
import { leg } from "./leg.js";

const folder = process.argv[2];
const start = Array.from(readFileSync(`${folder}/start.safetensors`));
const store = (name, bytes) => writeFileSync(`${folder}/${name}.safetensors`, Buffer.from(bytes));

store("addon", await leg({ engine: "native" }, start));
store("wasm", await leg({ engine: "wasm" }, start));

const browser = await launch();
const page = await openPage(browser);
try {
  store("chromium", await page.call("../interchange/leg.js", "leg", {}, start));
} finally {
  await page.close();
  await browser.close();
}
