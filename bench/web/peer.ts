/** onnxruntime-web on one thread. Only scripts/bench installs it, so it is imported at run time. */

type Input = [type: "float32" | "int64", data: Float32Array | BigInt64Array, shape: number[]];

interface Runtime {
  env: { wasm: { numThreads: number } };
  Tensor: new (...input: Input) => object;
  InferenceSession: {
    create(url: string): Promise<{
      run(inputs: Record<string, object>): Promise<Record<string, { data: Float32Array }>>;
    }>;
  };
}

/** A session of peer.onnx, as a function from its inputs to its first output. */
export async function openPeer(): Promise<
  (inputs: Record<string, Input>) => Promise<Float32Array>
> {
  const script = new URL("ort.wasm.min.mjs", location.href).href;
  const runtime = (await import(/* @vite-ignore */ script)) as Runtime;
  runtime.env.wasm.numThreads = 1;
  const session = await runtime.InferenceSession.create("peer.onnx");
  return async (inputs) => {
    const feeds = Object.entries(inputs).map(
      ([name, input]) => [name, new runtime.Tensor(...input)] as const,
    );
    const [output] = Object.values(await session.run(Object.fromEntries(feeds)));
    return output?.data ?? new Float32Array();
  };
}
