// The suite in Node, and what only Node has, on the engine that QUAVER_TEST_ENGINE names.
import assert from "node:assert/strict";
import { once } from "node:events";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { Worker } from "node:worker_threads";

import { ArgumentError, FileError, FormatError, init, Int8Linear } from "quaver";
import { names, run } from "./suite/index.js";
import { rejects, same } from "./support/check.js";
import { examples } from "./support/examples.js";
import { execute, root, runScript, scratchFolder } from "./support/project.js";

const engine = process.env.QUAVER_TEST_ENGINE ?? "native";

for (const threads of engine === "wasm" ? [1, 2] : [2])
  for (const name of names)
    test(`${name} (${threads} threads)`, () => run(name, { engine, threads }));

test("the library, the package and its scripts have one version", async () => {
  const { version } = JSON.parse(fs.readFileSync(path.join(root, "package.json")));
  same((await init({ engine })).info().version, version);
});

test("save replaces a file that is in use, and load reads it", async () => {
  const qv = await init({ engine });
  const file = path.join(scratchFolder(), "modèle.safetensors");
  const layer = Int8Linear.fromFloat(qv.tensor([1, 2, 3, 4], [2, 2]));
  await qv.save(file, { layer });
  const loaded = (await qv.load(pathToFileURL(file))).int8Linear("layer");
  const x = qv.tensor([5]);
  const saving = qv.save(file, { x });
  x.dispose();
  await saving;
  same(loaded.weight.export(), layer.weight.export());
  same((await qv.load(file)).tensor("x").item(), 5);
  same(fs.readdirSync(path.dirname(file)), [path.basename(file)]);
});

test("a save and a read finish although the runtime is disposed", async () => {
  const qv = await init({ engine });
  const [file, x] = [path.join(scratchFolder(), "last.safetensors"), qv.tensor([3, 4])];
  const pending = Promise.all([x.toArrayAsync(), qv.save(file, { x })]);
  qv.dispose();
  same((await pending)[0], [3, 4]);
  same((await (await init({ engine })).load(file)).tensor("x").toArray(), [3, 4]);
});

test("save replaces a link, keeps a file's mode, and refuses to save nothing", async () => {
  const qv = await init({ engine });
  const [folder, x] = [scratchFolder(), qv.tensor([1])];
  const [blob, link] = ["b".repeat(250), "link"].map((name) => path.join(folder, name));
  fs.writeFileSync(blob, "shared");
  fs.chmodSync(blob, 0o664);
  fs.symlinkSync(blob, link);
  await qv.save(link, { x });
  same([fs.lstatSync(link).isFile(), fs.readFileSync(blob, "utf8")], [true, "shared"]);
  await qv.save(blob, { x });
  same(fs.statSync(blob).mode & 0o777, 0o664);
  for (const nothing of [undefined, new (class Hidden {})()])
    await rejects(qv.save(blob, nothing), ArgumentError, /contents is/);
  same((await qv.load(blob)).names, ["x"]);
});

test("saves and loads that aren't awaited keep their order", async () => {
  const qv = await init({ engine });
  const file = path.join(scratchFolder(), "order.safetensors");
  const saves = [1 << 22, 1].map((size) => qv.save(file, { x: qv.zeros([size]) }));
  same((await qv.load(file)).describe("x").shape, [1]);
  await Promise.all(saves);
  same((await qv.load(file)).describe("x").shape, [1]);
});

test("a worker or the process may end in the middle of an asynchronous call", async () => {
  const busy = `import(${JSON.stringify(import.meta.resolve("quaver"))}).then(async ({ init }) => {
    const qv = await init({ engine: "${engine}", threads: 2 });
    const x = qv.zeros([700, 700]);
    await qv.denseAsync(x, x);
    setTimeout(() => process.exit(0), 5);
    for (;;) (await qv.denseAsync(x, x)).dispose();
  });`;
  same(await once(new Worker(busy, { eval: true }), "exit"), [0]);
  same(await runScript(busy), "");
});

test("a file that can't be read or written is named, and the old one stays", async () => {
  const qv = await init({ engine });
  const folder = scratchFolder();
  const [x, file] = [qv.tensor([1]), path.join(folder, "old.safetensors")];
  await rejects(qv.load(file), FileError, /old\.safetensors/);
  await rejects(qv.save(path.join(folder, "no/such"), { x }), FileError, /no\/such/);
  await rejects(qv.save(folder, { x }), FileError, /quaver-/);
  fs.writeFileSync(file, "<html>Sign in</html>");
  await rejects(qv.load(file), FormatError, /old\.safetensors.*HTML/);

  await qv.save(file, { x });
  const tooLarge = `import { init } from "quaver";
    const qv = await init({ engine: "${engine}" });
    await qv.save(${JSON.stringify(file)}, { x: qv.zeros([100000]) }).catch((error) => console.log(error.name));`;
  const limited = [
    "-c",
    'ulimit -f 8 && exec "$@"',
    "sh",
    process.execPath,
    "--input-type=module",
    "-e",
    tooLarge,
  ];
  same(await execute("sh", limited), "FileError");
  same(
    [(await qv.load(file)).tensor("x").item(), fs.readdirSync(folder)],
    [1, ["old.safetensors"]],
  );
});

test("a script that disposes nothing finishes its calls, is collected, and exits", async () => {
  const script = `import { init } from "quaver";
    const qv = await init({ engine: "${engine}", threads: 2 });
    for (let i = 0; i < 100; i++) qv.zeros([1000]);
    for (let i = 0; i < 100 && qv.memory().handles > 1; i++) await new Promise((done) => setTimeout(done, 10, gc()));
    console.log(qv.memory().handles <= 1);
    qv.activateAsync(Float32Array.of(-3), "relu").then((y) => console.log(y.item()));`;
  same(await runScript(script, { timeout: 120_000 }, ["--expose-gc"]), "true\n0");
});

test("a runtime that is dropped gives its memory back", async () => {
  const script = `import { init } from "quaver";
    const resident = () => process.memoryUsage.rss() >> 20;
    const start = resident();
    await init({ engine: "${engine}", threads: 2, device: "cpu" }).then((qv) => void qv.zeros([1 << 26]).copyFrom(qv.zeros([1 << 26])));
    const full = resident();
    for (let i = 0; i < 300 && resident() > full - 200; i++) await new Promise((done) => setTimeout(done, 10, gc()));
    console.log(full - start > 200, resident() <= full - 200);`;
  same(await runScript(script, {}, ["--expose-gc"]), "true true");
});

test("worker threads each run their own runtime", async () => {
  const source = `import(${JSON.stringify(import.meta.resolve("quaver"))}).then(async ({ init }) => {
    const { parentPort, workerData } = await import("node:worker_threads");
    const qv = await init({ engine: "${engine}", threads: 2 });
    parentPort.postMessage((await qv.activateAsync(workerData, "sqrelu")).toArray());
  });`;
  const inputs = [Float32Array.of(1, -2, 3, 4), Float32Array.of(5)];
  const results = inputs.map(
    async (workerData) =>
      (await once(new Worker(source, { eval: true, workerData }), "message"))[0],
  );
  same(
    [await Promise.all(results), inputs[0]],
    [
      [[1, 0, 9, 16], [25]],
      [1, -2, 3, 4],
    ],
  );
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

test("the manual's examples print what they say", async () => {
  const cwd = scratchFolder();
  fs.mkdirSync(path.join(cwd, "node_modules"));
  fs.symlinkSync(root, path.join(cwd, "node_modules/quaver"));
  assert.ok(examples.length > 0);
  for (const { source, prints } of examples) {
    const output = await runScript(source.replace("init()", `init({ engine: "${engine}" })`), {
      cwd,
    });
    assert.ok(prints && output.endsWith(prints), `expected ${prints}; got ${output}`);
  }
});
