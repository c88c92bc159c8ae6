/** Everything that the page can ask of its worker. */
import { init } from "quaver";
import type { Info, Quaver } from "quaver";

import { Classifier } from "./classifier.js";
import { downloadModel } from "./download.js";
import { Encoder } from "./encoder.js";
import { stack } from "./glue.js";
import { labelsOf, parseSentences } from "./sentences.js";
import type { Sentence } from "./sentences.js";

const BATCH_TOKENS = 512;
const MOST_MATCHES = 6;
const STEPS = 200;

export type News =
  | { kind: "download" | "embed"; done: number; total: number }
  | { kind: "loss"; step: number; loss: number };

export interface Answer {
  matches: (Sentence & { similarity: number })[];
  /** Empty until there is a classifier. */
  guesses: { label: string; probability: number }[];
  milliseconds: number;
}

export class Workbench {
  readonly #tell: (news: News) => void;
  #loaded: { qv: Quaver; encoder: Encoder } | undefined;
  #embeddings = new Map<string, Float32Array>();
  #classifier: Classifier | undefined;

  constructor(tell: (news: News) => void) {
    this.#tell = tell;
  }

  get #model(): { qv: Quaver; encoder: Encoder } {
    if (!this.#loaded) throw new Error("the model isn't loaded");
    return this.#loaded;
  }

  async load(folder: string): Promise<Info & { bytes: number }> {
    const files = await downloadModel(new URL(folder), (done, total) => {
      this.#tell({ kind: "download", done, total });
    });
    const qv = await init();
    try {
      this.#loaded = { qv, encoder: new Encoder(qv, files) };
    } catch (error) {
      qv.dispose();
      throw error;
    }
    return { ...qv.info(), bytes: qv.memory().bytes };
  }

  /** Embeds only the sentences that are new, and forgets those that are gone. */
  #embed<T extends Sentence>(sentences: T[]): (T & { embedding: Float32Array })[] {
    const { encoder } = this.#model;
    const known = this.#embeddings;
    const fresh = [...new Set(sentences.map(({ text }) => text))].filter((t) => !known.has(t));
    let batch: number[][] = [];
    for (const [index, text] of fresh.entries()) {
      batch.push(encoder.tokenize(text));
      if (batch.flat().length < BATCH_TOKENS && index + 1 < fresh.length) continue;
      const texts = fresh.slice(index + 1 - batch.length, index + 1);
      encoder.embed(batch).forEach((embedding, i) => known.set(texts[i] ?? "", embedding));
      batch = [];
      this.#tell({ kind: "embed", done: index + 1, total: fresh.length });
    }
    const embedded = sentences.map((each) => ({
      ...each,
      embedding: known.get(each.text) ?? new Float32Array(),
    }));
    this.#embeddings = new Map(embedded.map(({ text, embedding }) => [text, embedding]));
    return embedded;
  }

  search(source: string, query: string): Answer {
    const { qv, encoder } = this.#model;
    const sentences = this.#embed(parseSentences(source));
    const started = performance.now();
    const wanted = stack(encoder.embed([encoder.tokenize(query)]));
    const all = stack(sentences.map(({ embedding }) => embedding));
    const similarities = qv.scope(() =>
      qv.dense(wanted, qv.tensor(all, [sentences.length, encoder.width])).toFloat32Array(),
    );
    const matches = sentences
      .map(({ text, label }, index) => ({ text, label, similarity: similarities[index] ?? NaN }))
      .sort((a, b) => b.similarity - a.similarity)
      .slice(0, MOST_MATCHES);
    const guesses = this.#classifier?.predict(wanted) ?? [];
    return { matches, guesses, milliseconds: performance.now() - started };
  }

  /** Goes on with the classifier that there is, unless the labels have changed. */
  async train(source: string): Promise<void> {
    const { qv, encoder } = this.#model;
    const sentences = parseSentences(source);
    const labels = labelsOf(sentences);
    if (labels.length < 2)
      throw new Error('training needs sentences under at least two labels: lines like "# food"');
    const examples = this.#embed(sentences).flatMap(({ label, embedding }) =>
      label === undefined ? [] : { label, embedding },
    );
    let classifier = this.#classifier;
    if (classifier?.labels.join("\n") !== labels.join("\n")) {
      classifier = Classifier.create(qv, encoder.width, labels);
      this.#classifier?.dispose();
      this.#classifier = classifier;
    }
    for (let i = 0; i < STEPS; i++) {
      const loss = classifier.step(examples);
      this.#tell({ kind: "loss", step: classifier.losses.length, loss });
      await new Promise((resolve) => setTimeout(resolve)); // searches go on meanwhile
    }
  }

  save(source: string): Uint8Array<ArrayBuffer> {
    const metadata = { sentences: source };
    return this.#classifier?.save(metadata) ?? this.#model.qv.serialize({}, { metadata });
  }

  /** A file that is refused changes nothing. */
  open(bytes: ArrayBuffer): { source: string; losses: number[] } {
    const { qv, encoder } = this.#model;
    using file = qv.deserialize(bytes);
    const source = file.metadata.sentences;
    if (source === undefined) throw new Error("this safetensors file wasn't saved by this page");
    const classifier = file.names.length ? Classifier.load(qv, encoder.width, file) : undefined;
    this.#classifier?.dispose();
    this.#classifier = classifier;
    return { source, losses: classifier?.losses ?? [] };
  }
}
