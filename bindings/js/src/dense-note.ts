/** The metadata that holds a float layer's activation. Its other options depend on the machine. */
import { messageOf } from "../../../wasm/instance.js";
import { only } from "./checks.js";
import { FormatError } from "./errors.js";
import type { Activation } from "./names.js";
import type { DenseOptions } from "./ops/index.js";
import type { Table } from "./table.js";

const PREFIX = "quaver.dense.";

export function denseNote(layer: string, activation: Activation = "none"): [string, string] {
  return [PREFIX + layer, JSON.stringify({ activation })];
}

export function readDenseNote(
  table: Table,
  metadata: Readonly<Record<string, string>>,
  layer: string,
): DenseOptions {
  try {
    const options = JSON.parse(metadata[PREFIX + layer] ?? "{}") as DenseOptions;
    table.struct("qv_dense_options", "options", only("options", options, ["activation"]));
    return options;
  } catch (cause) {
    throw new FormatError(`metadata "${PREFIX}${layer}": ${messageOf(cause)}`, { cause });
  }
}
