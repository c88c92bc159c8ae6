// Fine-tuning a Model, on every engine. Each case gets the options that choose one.
import { close, ok, rejects, same, throws } from "../support/check.js";
import {
  ArgumentError,
  DeviceError,
  DisposedError,
  FormatError,
  Model,
  ModelOptimizer,
  Optimizer,
  ShapeError,
} from "../support/quaver.js";
import { bytesOf, CONTEXT, encoder, END, learner, VOCABULARY, WIDTH } from "./tiny.js";

const user = (content) => ({ role: "user", content });
const assistant = (content) => ({ role: "assistant", content });
const BATCH = [[user("hi"), assistant("aye")], "some text", bytesOf("and a longer list of ids")];
const EIGHT_BITS = { lr: 0.01, min8bitSize: 0, stepOptions: { maxGradNorm: 1 } };

async function withModel(source, options, work) {
  const model = await Model.load(source, options);
  return work(model).finally(() => model.dispose());
}

async function valuesOf(tensors) {
  const arrays = await Promise.all(Object.values(tensors).map((each) => each.toFloat32Array()));
  return arrays.flatMap((array) => [...array]);
}

async function train(model, optimizer, steps, batch = BATCH) {
  const losses = [];
  while (losses.length < steps) {
    const { loss, gradients } = await model.lossWithGrad(batch);
    await optimizer.step(gradients);
    losses.push(loss);
  }
  return losses;
}

async function startTraining(model, adapter) {
  await model.addAdapter(adapter);
  return ModelOptimizer.create(model.parameters(), "adam", EIGHT_BITS);
}

/** The ids of a text in which each "$" is the end token, and whose parts in [ ] count. */
function marked(text) {
  const parts = text
    .split(/[[\]]/)
    .map((part) => bytesOf(part).map((id) => (id === 36 ? END : id)));
  return [parts.flat(), parts.flatMap((ids, index) => ids.map(() => index % 2 === 1))];
}

/** Checks a batch's loss against one taken from the logits of these marked texts. */
async function checkLoss(model, batch, texts, options) {
  const losses = [];
  for (const [ids, counted] of texts.map(marked)) {
    const rows = await model.logits(ids);
    for (const [at, row] of rows.slice(0, -1).entries())
      if (counted[at + 1])
        losses.push(Math.log(row.reduce((sum, x) => sum + Math.exp(x), 0)) - row[ids[at + 1]]);
  }
  same(await model.countTokens(batch, options), losses.length);
  close([await model.loss(batch, options)], [losses.reduce((a, b) => a + b) / losses.length]);
}

export const cases = {
  async "a loss counts the replies of chats, and all of texts and ids"(options) {
    const float = { ...options, format: "float" }; // in int8, the two paths round some values apart
    const chat = [user("a"), assistant("b"), user("c"), assistant("dé"), user("unanswered")];
    await withModel(learner(), float, async (model) => {
      const texts = ["user:a$\nassistant:[b$]\nuser:c$\nassistant:[dé$]", "t[ext]", "i[ds]"];
      await checkLoss(model, [chat, "text", Int32Array.from(bytesOf("ids"))], texts);
      const counted = [[1, 0, 1, 0], Uint8Array.of(0, 1)];
      await checkLoss(model, [bytesOf("abcd"), bytesOf("ef")], ["ab[c]d", "e[f]"], { counted });
    });
    const forgetful =
      "{% for m in messages %}{{ m.role }}:{% if m.role == 'user' or loop.last %}" +
      "{{ m.content }}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";
    await withModel({ ...learner(), "chat_template.jinja": forgetful }, float, (model) =>
      checkLoss(
        model,
        [chat],
        ["user:a$assistant:[b$]", "user:a$assistant:$user:c$assistant:[dé$]"],
      ),
    );
  },

  "gradients are the loss's slopes, and add up over batches": (options) =>
    withModel(learner(), { ...options, format: "float" }, async (model) => {
      const optimizer = await startTraining(model, { rank: 4, targets: ["v_proj", "up_proj"] });
      const name = "base_model.model.model.layers.0.self_attn.v_proj.lora_A.weight";
      const parameters = model.parameters();
      same([Object.keys(parameters).length, parameters[name].shape], [4, [4, WIDTH]]);
      await train(model, optimizer, 2);

      const { loss, gradients } = await model.lossWithGrad(BATCH);
      close([loss], [await model.loss(BATCH)]);
      for (const [name, parameter] of Object.entries(parameters)) {
        const [values, slopes] = [
          await parameter.toFloat32Array(),
          await gradients[name].toFloat32Array(),
        ];
        const length = Math.hypot(...slopes);
        const lossAt = async (distance) => {
          await parameter.write(
            values.map((value, at) => value + (distance * slopes[at]) / length),
          );
          return model.loss(BATCH);
        };
        close([((await lossAt(0.01)) - (await lossAt(-0.01))) / 0.02], [length], 0.01);
        await parameter.write(values);
      }

      const whole = await valuesOf(gradients);
      same(await valuesOf((await model.lossWithGrad(BATCH, { recompute: true })).gradients), whole);
      const divisor = await model.countTokens(BATCH);
      const first = await model.lossWithGrad(BATCH.slice(0, 1), { divisor });
      const rest = await model.lossWithGrad(BATCH.slice(1), { divisor, addTo: first.gradients });
      close([first.loss + rest.loss], [loss]);
      close(await valuesOf(rest.gradients), whole);
      same(await valuesOf(first.gradients), await valuesOf(rest.gradients));
    }),

  "an adapter learns a reply, which removing undoes and merging keeps": (options) =>
    withModel(learner(), options, async (model) => {
      const [question, lesson] = [[user("hi")], [BATCH[0]]];
      const answer = (from) => from.generate(question, { maxNewTokens: 6 });
      const [before, logits] = [await answer(model), await model.logits(question)];
      const optimizer = await startTraining(model);
      optimizer.options.lr = 0.003; // at 0.01, Adam often throws a learned lesson off again
      same(await answer(model), before); // which fills the cache that the steps make wrong
      const losses = await train(model, optimizer, 40, lesson);
      ok(losses.at(-1) < losses[0] / 10, String(losses));
      ok(before !== "aye");
      same(await answer(model), "aye");

      const files = await model.serializeAdapter();
      same(Object.keys(files), ["adapter_config.json", "adapter_model.safetensors"]);
      await model.removeAdapter();
      same([model.parameters(), await model.logits(question)], [{}, logits]);
      await model.loadAdapter(files);
      same(await answer(model), "aye");
      await model.mergeAdapter();
      same([model.parameters(), await answer(model)], [{}, "aye"]);
      same(await withModel(await model.serialize(), options, answer), "aye");
    }),

  async "a run goes on from its files bit for bit, and bad files change nothing"(options) {
    const [files, losses, values] = await withModel(learner(), options, async (model) => {
      const optimizer = await startTraining(model, { dropout: 0.1, seed: 3 });
      optimizer.overrides[Object.keys(model.parameters())[1]] = { lr: 0.02 };
      await train(model, optimizer, 3);
      optimizer.options.lr = 0.005;
      const files = await model.serializeAdapter({ optimizer });
      return [files, await train(model, optimizer, 3), await valuesOf(model.parameters())];
    });
    const sizes = ["optimizer", "adapter_model"].map((name) => files[`${name}.safetensors`].size);
    ok(sizes[0] < 1.2 * sizes[1], `two 8-bit moments and their notes take ${sizes}`);

    await withModel(learner(), options, async (model) => {
      const config = JSON.parse(await files["adapter_config.json"].text());
      const refuseAll = async () => {
        for (const [name, contents, cause] of [
          ["adapter_config.json", JSON.stringify({ ...config, use_dora: true }), /use_dora/],
          ["adapter_config.json", "", /adapter_config\.json/],
          ["adapter_model.safetensors", new Blob(["<html>"]), /adapter_model\.safetensors/],
          ["optimizer.safetensors", undefined, /no optimizer\.safetensors/],
          ["optimizer.safetensors", files["adapter_model.safetensors"], /no optimizer state/],
        ])
          await rejects(
            model.loadAdapter({ ...files, [name]: contents }, { optimizer: true }),
            FormatError,
            cause,
          );
      };
      await refuseAll();
      await rejects(model.serializeAdapter(), ArgumentError, /no adapter/);
      // The second time, the values go into the adapter that is there.
      for (let round = 0; round < 2; round++) {
        const picked = Object.entries(files).map(([name, blob]) => new File([blob], name));
        const optimizer = await model.loadAdapter(picked, { optimizer: true });
        same([optimizer.options.lr, optimizer.stepOptions.maxGradNorm], [0.005, 1]);
        same(await train(model, optimizer, 3), losses);
        await refuseAll();
        same(await valuesOf(model.parameters()), values);
      }
    });
  },

  async "mistakes in training are named, and change nothing"(options) {
    await withModel(learner(), options, async (model) => {
      await rejects(model.lossWithGrad(BATCH), ArgumentError, /no adapter/);
      await rejects(ModelOptimizer.create(model.parameters()), ArgumentError, /addAdapter/);
      for (const [adapter, cause] of [
        [{ rank: 0 }, /rank/],
        [{ r: 4 }, /options\.r is unknown/],
        [{ targets: ["attn"] }, /attn/],
        [{ targets: "q_proj" }, /expected an array/],
        [{ targets: [] }, /at least one/],
      ])
        await rejects(model.addAdapter(adapter), ArgumentError, cause);
      const optimizer = await startTraining(model);
      const parameters = model.parameters();
      const [[name, parameter]] = Object.entries(parameters);
      await rejects(model.addAdapter(), ArgumentError, /adapter/);
      throws(() => new Optimizer(parameters), ArgumentError, /ModelOptimizer\.create/);
      await rejects(ModelOptimizer.create(parameters, "adam", { rate: 1 }), ArgumentError, /rate/);
      await rejects(parameter.write([1]), ShapeError, /1 values/);

      const { gradients } = await model.lossWithGrad(BATCH);
      const kept = await valuesOf({
        ...Object.values(parameters).concat(Object.values(gradients)),
      });
      for (const [batch, more, cause] of [
        ["text", {}, /expected a list/],
        [BATCH[0], {}, /expected a list/],
        [["a b", [user("a")]], {}, /batch\[1\]: .*no message of the role "assistant"/],
        [[[assistant("a")]], {}, /batch\[0\]: .*starts with a reply/],
        [["a b", "a".repeat(CONTEXT + 1)], {}, /batch\[1\] has 97 ids/],
        [["a b", ""], {}, /batch\[1\] has 0 ids/],
        [[[1, VOCABULARY]], {}, /264/],
        [[[1]], {}, /count/],
        [[], {}, /count|empty|no sequence/],
        [["ab"], { counted: [[1, 1]] }, /for a batch of id lists/],
        [[[1, 2]], { counted: [[1]] }, /has 1 marks; expected 2/],
        [BATCH, { divisor: 0 }, /divisor/],
        [BATCH, { addTo: { [name]: gradients[name] } }, /all the gradients/],
      ])
        await rejects(model.lossWithGrad(batch, more), ArgumentError, cause);
      await rejects(optimizer.step({}), ArgumentError, /is missing/);
      await rejects(optimizer.step({ loss: 1, gradients }), ArgumentError, /gradients\.loss is 1/);
      await rejects(optimizer.step(parameters), ArgumentError, /is a parameter/);
      optimizer.options.lr = -1;
      await rejects(optimizer.step(gradients), ArgumentError, /lr/);
      optimizer.options.lr = 0.01;
      same(await valuesOf({ ...Object.values(parameters).concat(Object.values(gradients)) }), kept);

      await withModel(learner(), options, async (other) => {
        await rejects((await startTraining(other)).step(gradients), DeviceError, /another model/);
        await rejects(other.serializeAdapter({ optimizer }), DeviceError, /another model/);
      });
      const next = await model.lossWithGrad(BATCH);
      await rejects(optimizer.step(gradients), DisposedError, /until the next lossWithGrad/);
      await rejects(model.lossWithGrad(BATCH, { addTo: gradients }), DisposedError, /addTo/);
      const signal = globalThis.AbortSignal.abort(new ArgumentError("enough"));
      await rejects(
        model.lossWithGrad([[1, 2]], { addTo: next.gradients, signal }),
        ArgumentError,
        /enough/,
      );
      await rejects(optimizer.step(next.gradients), DisposedError, /is gone/);
      await model.removeAdapter();
      await rejects(parameter.toFloat32Array(), DisposedError, /adapter is removed/);
      await rejects(optimizer.step({}), DisposedError, /adapter removed/);
    });
    await withModel(encoder(), options, (model) =>
      rejects(model.addAdapter(), ArgumentError, /encoder/),
    );
  },

  "a training loop's memory stays flat": (options) =>
    withModel(learner(), { ...options, engine: "wasm" }, async (model) => {
      const heaps = [];
      for (let round = 0; round < 12; round++) {
        await train(model, await startTraining(model, { rank: 64 }), 2);
        await model.serializeAdapter();
        await model.removeAdapter();
        heaps.push(await model.heapBytes());
      }
      ok(heaps[1] > model.byteLength);
      same(heaps.at(-1), heaps[1]);
    }),
};
