import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";

import { init, LoadError } from "quaver";
import { forward, forwardOnPhone } from "../pages/scenes.js";
import { rejects, same } from "../support/check.js";
import { wrongModules } from "../support/modules.js";
import { engine, root, runScript, scratchFolder } from "../support/project.js";

test("the library, the package and its scripts have one version", async () => {
  const { version } = JSON.parse(fs.readFileSync(path.join(root, "package.json")));
  same((await init({ engine })).info().version, version);
});

test("without an addon that loads, Node falls back to WebAssembly and says why", async () => {
  const cwd = scratchFolder();
  for (const part of ["package.json", "dist/js"])
    fs.cpSync(path.join(root, part), path.join(cwd, part), { recursive: true });
  const script = `import { init } from "quaver";
    const { engine, notes } = (await init()).info();
    console.log(engine, notes[0], await init({ engine: "native" }).catch((error) => error.name));`;
  const folder = path.join(cwd, `dist/js/native/${process.platform}-${process.arch}`);
  fs.rmSync(folder, { recursive: true, force: true });
  assert.match(await runScript(script, { cwd }), /^wasm .* no addon for \w+-\w+ UnavailableError$/);
  fs.mkdirSync(folder, { recursive: true });
  fs.writeFileSync(path.join(folder, "quaver.node"), "built for another machine");
  assert.match(
    await runScript(script, { cwd }),
    /^wasm .* addon doesn't load: .*quaver\.node.* UnavailableError$/,
  );
});

if (engine === "wasm") {
  test("four threads, a smaller shared memory and none give the same results", async () => {
    const { y } = await forward({ engine, threads: 1 });
    const runs = [
      await forward({ engine, threads: 4 }),
      await forwardOnPhone(2000),
      await forwardOnPhone(0),
    ];
    same(
      runs.map((run) => [run.threads, run.y]),
      [4, 2, 1].map((threads) => [threads, y]),
    );
  });

  test("a wrong module names its path and cause, and a retry works", async () => {
    const url = path.join(scratchFolder(), "quaver.wasm");
    const load = () => init({ engine, wasm: { url } });
    await rejects(load(), LoadError, /quaver\.wasm: ENOENT/);
    for (const [{ body }, cause] of wrongModules) {
      fs.writeFileSync(url, body);
      same((await rejects(load(), LoadError, cause)).url, url);
    }
    fs.copyFileSync(new URL(import.meta.resolve("quaver/quaver.wasm")), url);
    same((await load()).tensor([3]).item(), 3);
  });
}
