import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { examplesOf, PAGES } from "../support/examples.js";
import { engine, root, runScript, scratchFolder } from "../support/project.js";

for (const page of PAGES)
  test(`the examples of ${page} run, and print what they say`, async () => {
    const cwd = scratchFolder();
    fs.mkdirSync(path.join(cwd, "node_modules"));
    fs.symlinkSync(root, path.join(cwd, "node_modules/quaver"));
    const examples = examplesOf(page);
    assert.ok(examples.length > 0);
    for (const { source, prints } of examples) {
      const output = await runScript(source.replace("init()", `init({ engine: "${engine}" })`), {
        cwd,
      });
      assert.ok(prints && output.endsWith(prints), `expected ${prints}; got ${output}`);
    }
  });
