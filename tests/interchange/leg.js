// The JavaScript leg of the exchange that exchange.py describes.
import { init } from "../js/support/quaver.js";

const STEPS = 5;

/** From the bytes of PyTorch's file to those of the result, as lists, which pages can pass. */
export async function leg(options, start) {
  const qv = await init(options);
  const file = qv.deserialize(Uint8Array.from(start));
  const [body, head] = [file.loadInt8Layer("body"), file.loadDenseLayer("head")];
  const optimizer = file.loadOptimizer({ head });
  const hidden = body.forward(file.load("x"));
  const [logits, targets] = [head.forward(hidden), file.load("targets")];
  for (let step = 0; step < STEPS; step++) {
    const pass = head.forwardSaving(hidden);
    const { gradLogits } = qv.crossEntropyWithGrad(pass.y, targets);
    optimizer.step({ head: head.backward(gradLogits, pass) });
  }
  const result = Array.from(qv.serialize({ body, head, logits }, { optimizer }));
  qv.dispose();
  return result;
}
