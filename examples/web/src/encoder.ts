/** A BERT sentence encoder, such as all-MiniLM-L6-v2, with its linear layers in int8. */
import { Tokenizer } from "@huggingface/tokenizers";
import { Int8Linear } from "quaver";
import type { Activation, Quaver, QuaverFile, Tensor } from "quaver";

import type { ModelFiles } from "./download.js";
import { addAndNormalize, attend, pool } from "./glue.js";
import type { Norm, Span } from "./glue.js";

/** The model was trained to read this many, and longer sentences are cut. */
const MOST_TOKENS = 256;

interface Block {
  query: Int8Linear;
  key: Int8Linear;
  value: Int8Linear;
  mix: Int8Linear;
  mixNorm: Norm;
  expand: Int8Linear;
  contract: Int8Linear;
  contractNorm: Norm;
}

export class Encoder {
  readonly width: number;
  readonly #qv: Quaver;
  readonly #heads: number;
  readonly #tokenizer: Tokenizer;
  readonly #words: Tensor;
  /** With the first token type's embedding added to each. */
  readonly #positions: Float32Array;
  readonly #firstNorm: Norm;
  readonly #blocks: Block[];

  constructor(qv: Quaver, { config, tokenizer, tokenizerConfig, weights }: ModelFiles) {
    this.#qv = qv;
    this.width = config.hidden_size;
    this.#heads = config.num_attention_heads;
    this.#tokenizer = new Tokenizer(tokenizer, tokenizerConfig);

    using file: QuaverFile = qv.deserialize(weights);
    const values = (name: string): Float32Array => qv.scope(() => file.view(name).toFloat32Array());
    const norm = (name: string): Norm => ({
      gain: values(`${name}.LayerNorm.weight`),
      bias: values(`${name}.LayerNorm.bias`),
      epsilon: config.layer_norm_eps,
    });
    const linear = (name: string, activation: Activation = "none"): Int8Linear =>
      qv.scope(() =>
        Int8Linear.fromFloat(file.view(`${name}.weight`), file.view(`${name}.bias`), {
          activation,
        }),
      );

    this.#words = file.load("embeddings.word_embeddings.weight", { dtype: "float16" });
    const firstType = values("embeddings.token_type_embeddings.weight");
    this.#positions = values("embeddings.position_embeddings.weight").map(
      (value, index) => value + (firstType[index % this.width] ?? NaN),
    );
    this.#firstNorm = norm("embeddings");
    this.#blocks = Array.from({ length: config.num_hidden_layers }, (_, index) => {
      const block = `encoder.layer.${index}`;
      return {
        query: linear(`${block}.attention.self.query`),
        key: linear(`${block}.attention.self.key`),
        value: linear(`${block}.attention.self.value`),
        mix: linear(`${block}.attention.output.dense`),
        mixNorm: norm(`${block}.attention.output`),
        expand: linear(`${block}.intermediate.dense`, "gelu"),
        contract: linear(`${block}.output.dense`),
        contractNorm: norm(`${block}.output`),
      };
    });
  }

  tokenize(text: string): number[] {
    const { ids } = this.#tokenizer.encode(text);
    return ids.length > MOST_TOKENS ? [...ids.slice(0, MOST_TOKENS - 1), ...ids.slice(-1)] : ids;
  }

  /** A unit vector for each sentence. Their tokens lie end to end, so nothing is padded. */
  embed(sentences: number[][]): Float32Array[] {
    const qv = this.#qv;
    const { width } = this;
    const ids = Int32Array.from(sentences.flat());
    let rows = qv.scope(() => qv.embedding(this.#words, ids).toFloat32Array());
    const positions = new Float32Array(rows.length);
    let next = 0;
    const spans = sentences.map(({ length }): Span => {
      positions.set(this.#positions.subarray(0, length * width), next * width);
      next += length;
      return { start: next - length, length };
    });
    addAndNormalize(rows, positions, this.#firstNorm);

    const advance = (norm: Norm, layers: (x: Tensor) => Tensor): void => {
      const output = qv.scope(() => layers(qv.tensor(rows, [ids.length, width])).toFloat32Array());
      addAndNormalize(output, rows, norm);
      rows = output;
    };
    for (const { query, key, value, mix, mixNorm, expand, contract, contractNorm } of this
      .#blocks) {
      advance(mixNorm, (x) => {
        const parts = { query: query.forward(x), key: key.forward(x), value: value.forward(x) };
        return mix.forward(attend(qv, parts, this.#heads, spans));
      });
      advance(contractNorm, (x) => contract.forward(expand.forward(x)));
    }
    return spans.map((span) => pool(rows, width, span));
  }
}
