/** Fetches a model's files, with progress. */

export interface ModelFiles {
  config: {
    hidden_size: number;
    num_attention_heads: number;
    num_hidden_layers: number;
    layer_norm_eps: number;
  };
  tokenizer: object;
  tokenizerConfig: object;
  weights: ArrayBuffer;
}

/** `total` is 0 if the server doesn't say. */
type Progress = (received: number, total: number) => void;

async function download(url: URL, progress?: Progress): Promise<ArrayBuffer> {
  try {
    const response = await fetch(url);
    if (!response.ok || !response.body)
      throw new Error(`HTTP ${response.status}, ${(await response.text()).slice(0, 300)}`);
    const total = Number(response.headers.get("Content-Length"));
    const chunks: Uint8Array<ArrayBuffer>[] = [];
    const reader = response.body.getReader();
    let received = 0;
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      chunks.push(part.value);
      received += part.value.length;
      progress?.(received, total);
    }
    const bytes = new Uint8Array(received);
    chunks.reduce((at, chunk) => (bytes.set(chunk, at), at + chunk.length), 0);
    return bytes.buffer;
  } catch (cause) {
    throw new Error(`can't download ${url.href}: ${(cause as Error).message}`, { cause });
  }
}

export async function downloadModel(folder: URL, progress?: Progress): Promise<ModelFiles> {
  const json = async <T>(name: string): Promise<T> => {
    const text = new TextDecoder().decode(await download(new URL(name, folder)));
    if (!text.trimStart().startsWith("{")) throw new Error(`${folder.href}${name} isn't JSON`);
    return JSON.parse(text) as T;
  };
  return {
    config: await json("config.json"),
    tokenizer: await json("tokenizer.json"),
    tokenizerConfig: await json("tokenizer_config.json"),
    weights: await download(new URL("model.safetensors", folder), progress),
  };
}
