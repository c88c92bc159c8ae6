// The JavaScript leg of the exchange that exchange.py describes.
import { init } from "../js/support/quaver.js";

const STEPS = 5;

/** From the bytes of PyTorch's file to those of the result, as lists, which pages can pass. */
export async function leg(options, start) {
  const qv = await init(options);
  const file = qv.deserialize(Uint8Array.from(start));
  const [body, head] = [file.int8Linear("body"), file.fusedDense("head")];
  const optimizer = file.optimizer({ head });
  const hidden = body.forward(file.tensor("x"));
  const [logits, targets] = [head.forward(hidden), file.tensor("targets")];
  for (let step = 0; step < STEPS; step++) {
    const pass = head.forwardSaving(hidden);
    const { gradLogits } = qv.crossEntropyWithGrad(pass.y, targets);
    optimizer.step({ head: head.backward(gradLogits, pass) });
  }
  const result = Array.from(qv.serialize({ body, head, logits }, { optimizer }));
  qv.dispose();
  return result;
}
