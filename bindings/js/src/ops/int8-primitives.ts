/** The steps of LLM.int8(), one at a time. Leading dimensions of [..., K] count as rows. */
import { only } from "../checks.js";
import type { FloatDType, Layout } from "../names.js";
import type { Session } from "../session.js";
import type { Shape, Tensor } from "../tensor.js";
import { columnsOf, output, outputRows, rowsOf, shapeOf } from "./outputs.js";
import type { Optional } from "./outputs.js";

interface Threshold {
  /** Entries with abs >= this are outliers. Default: 0, none is. */
  threshold?: number;
}

interface Transposed {
  /** The tiled tensor holds the matrix's transpose. */
  transpose?: boolean;
}

export interface RowQuantized {
  codes: Tensor;
  scales: Tensor;
  /** uint8 [K], 1 for a column that holds one; null at threshold 0. */
  outliers: Tensor | null;
}

export interface DoubleQuantized {
  rowCodes: Tensor;
  rowScales: Tensor;
  columnCodes: Tensor;
  columnScales: Tensor;
  outliers: Tensor | null;
}

function rowOutputs(s: Session, x: Tensor, { threshold }: Threshold): RowQuantized {
  return {
    codes: output(s, x, shapeOf(x), "int8"),
    scales: output(s, x, shapeOf(x).slice(0, -1), "float32"),
    outliers: threshold ? output(s, x, [columnsOf(x)], "uint8") : null,
  };
}

function floatOutput(s: Session, like: Tensor, options: { dtype?: FloatDType }): Tensor {
  return output(s, like, shapeOf(like), only("options", options, ["dtype"]).dtype ?? "float32");
}

/** int8 codes with one absmax scale a row. An outlier's whole column gets code 0. */
export function int8QuantizeRows(s: Session, x: Tensor, options: Threshold = {}): RowQuantized {
  const result = rowOutputs(s, x, options);
  s.op("int8QuantizeRows", { x, options, ...result });
  return result;
}

/** The same by row and by column. By column only the outliers themselves get code 0. */
export function int8QuantizeDouble(
  s: Session,
  x: Tensor,
  options: Threshold = {},
): DoubleQuantized {
  const { codes, scales, outliers } = rowOutputs(s, x, options);
  const result = {
    rowCodes: codes,
    rowScales: scales,
    columnCodes: output(s, x, shapeOf(x), "int8"),
    columnScales: output(s, x, [columnsOf(x)], "float32"),
    outliers,
  };
  s.op("int8QuantizeDouble", { x, options, ...result });
  return result;
}

/** codes * scale / 127. */
export function int8DequantizeRows(
  s: Session,
  codes: Tensor,
  scales: Tensor,
  options: { dtype?: FloatDType } = {},
): Tensor {
  const x = floatOutput(s, codes, options);
  s.op("int8DequantizeRows", { codes, scales, x });
  return x;
}

/** igemmlt: the exact int32 product a bᵀ, for int8 a [..., K] and b [N, K]. */
export function int8Matmul(s: Session, a: Tensor, b: Tensor): Tensor {
  const product = outputRows(s, a, rowsOf(b), "int32");
  s.op("int8Matmul", { a, b, product });
  return product;
}

/** product * (rowScale / 127) * (columnScale / 127) + bias. */
export function int8DequantizeProduct(
  s: Session,
  product: Tensor,
  rowScales: Tensor,
  columnScales: Tensor,
  bias?: Optional,
  options: { dtype?: FloatDType } = {},
): Tensor {
  const y = floatOutput(s, product, options);
  s.op("int8DequantizeProduct", { product, rowScales, columnScales, bias, y });
  return y;
}

/** An int8 matrix, or its transpose, in one of cuBLASLt's orders, padded with zeros. */
export function int8Tile(
  s: Session,
  matrix: Tensor,
  layout: Layout,
  given: Transposed = {},
): Tensor {
  const options = { layout, ...given };
  const order = s.table.struct("qv_layout_options", "options", options);
  const shape = s
    .send("int8_tiled_shape", [rowsOf(matrix), columnsOf(matrix), ...order])
    .numbers(2);
  const tiled = output(s, matrix, shape);
  s.op("int8Tile", { matrix, options, tiled });
  return tiled;
}

/** The matrix of `shape` that `int8Tile` was given. */
export function int8Untile(
  s: Session,
  tiled: Tensor,
  layout: Layout,
  shape: Shape,
  options: Transposed = {},
): Tensor {
  const matrix = output(s, tiled, shape);
  s.op("int8Untile", { tiled, options: { layout, ...options }, matrix });
  return matrix;
}

/** Columns of a matrix that may be tiled, less its padding if given `rows`. A bad index gives zeros. */
export function extractColumns(
  s: Session,
  tiled: Tensor,
  indices: Tensor,
  { rows, ...options }: Transposed & { layout?: Layout; rows?: number } = {},
): Tensor {
  const height = rows ?? (options.transpose ? columnsOf(tiled) : rowsOf(tiled));
  const extracted = output(s, tiled, [height, rowsOf(indices)]);
  s.op("extractColumns", { tiled, indices, options, extracted });
  return extracted;
}
