// The files that a release wrote from Python, with the results that it computed from them.
import { test } from "node:test";

import { init } from "quaver";
import { close } from "../support/check.js";
import { engine, root } from "../support/project.js";
import { values } from "../support/reference.js";

test("a layer and an optimizer of format version 1 load and go on", async () => {
  const qv = await init({ engine, device: "cpu" });
  const open = (name) => qv.open(`${root}/tests/released/v1/${name}.safetensors`);
  const [model, arrays, expected] = await Promise.all(["model", "arrays", "expected"].map(open));
  const wave = (shape, phase) => {
    const length = shape.reduce((a, b) => a * b);
    return qv.tensor(
      Array.from({ length }, (_, at) => 3 * Math.sin(at * at * 0.37 + phase)),
      shape,
    );
  };
  close(model.loadInt8Layer("0").forward(wave([3, 16], 0)), values(expected.view("first layer")));

  const param = arrays.load("param");
  const before = values(param);
  arrays.loadOptimizer({ param }).step({ param: wave(param.shape, 9) });
  close(
    values(param).map((value, at) => value - before[at]),
    values(expected.view("step of arrays")),
  );
});
