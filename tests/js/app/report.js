import { init, Int8Linear } from "quaver";

export async function report(options) {
  try {
    const qv = await init({ threads: 2, ...options });
    const weight = qv.tensor([1, 0, -1, 2, 2, 2], [2, 3]);
    const layer = Int8Linear.fromFloat(weight, null, { activation: "relu" });
    const y = await qv
      .deserialize(qv.serialize({ layer }))
      .int8Linear("layer")
      .forwardAsync(qv.tensor([1, 1, 2]));
    const { engine, threads } = qv.info();
    return `${engine} on ${threads} threads: ${y.toArray().map(Math.round)}`;
  } catch (error) {
    return error.stack;
  }
}
