// What the garbage collector is told, and what it frees.
import { test } from "node:test";

import { same } from "../support/check.js";
import { engine, runScript } from "../support/project.js";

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

if (engine === "native") {
  test("the addon's memory makes the collector run", async () => {
    const script = `import { init } from "quaver";
      const qv = await init({ engine: "native", device: "cpu" });
      let made = 0;
      for (; made < 100 && qv.memory().handles === made; made++) await new Promise((done) => setTimeout(done, 5, void qv.zeros([2 ** 24])));
      console.log(made < 100);`;
    same(await runScript(script), "true");
  });

  test("a size that V8 would abort at is an error", async () => {
    const script = `import { init } from "quaver";
      const qv = await init({ engine: "native", device: "cpu" });
      const one = qv.zeros([1], "float16");
      const quantize = async (shape) => qv.int8WeightQuantizeAsync(one.view(shape, { strides: [0, 0] }));
      const faults = [[2 ** 30, 2 ** 30], [2 ** 24, 2 ** 23]].map((shape) => quantize(shape).catch((error) => error.name));
      console.log(...(await Promise.all(faults)), qv.memory().bytes);`;
    same(await runScript(script), "SizeOverflowError OutOfMemoryError 2");
  });
}
