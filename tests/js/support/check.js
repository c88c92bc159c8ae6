// The suite's list of cases and its assertions, for Node and browsers alike.

export const cases = new Map();

/** The contract's relative Frobenius errors. */
export const TOLERANCES = { float32: 1e-5, float16: 2e-3, bfloat16: 1e-2 };

/** `body` gets a runtime, and the options that made it. It must leave no call unfinished. */
export function test(name, body) {
  if (cases.has(name)) throw new Error(`two tests are named "${name}"`);
  cases.set(name, body);
}

export function ok(condition, message = "the condition is false") {
  if (!condition) throw new Error(message);
}

function plain(value) {
  if (ArrayBuffer.isView(value)) return Array.from(value, plain);
  if (value?.toArray) return { shape: value.shape, dtype: value.dtype, values: value.toArray() };
  return typeof value === "bigint" || (typeof value === "number" && !isFinite(value))
    ? `${value}`
    : value;
}

/** Exactly equal. A typed array equals a list, and tensors compare by shape, dtype and values. */
export function same(actual, expected) {
  const [a, b] = [actual, expected].map((each) => JSON.stringify(each, (_, value) => plain(value)));
  ok(a === b, `got ${a?.slice(0, 300)}; expected ${b?.slice(0, 300)}`);
}

export function relativeError(actual, expected) {
  const values = actual.toFloat32Array?.() ?? actual;
  ok(values.length === expected.length, `got ${values.length} values; expected ${expected.length}`);
  let [difference, norm] = [0, 0];
  expected.forEach((value, index) => {
    difference += (values[index] - value) ** 2;
    norm += value ** 2;
  });
  return Math.sqrt(difference / norm);
}

/** Within a relative Frobenius error; by default the contract's for float32. */
export function close(actual, expected, tolerance = TOLERANCES.float32) {
  const error = relativeError(actual, expected);
  ok(error <= tolerance, `the relative error is ${error}; expected at most ${tolerance}`);
}

function checkError(error, type, pattern) {
  ok(error, `expected ${type.name}, but nothing was thrown`);
  ok(
    error instanceof type && error.name === type.name,
    `expected ${type.name}; got ${error.stack}`,
  );
  ok(pattern.test(error.message), `expected ${pattern} in: ${error.message}`);
  return error;
}

export function throws(work, type, pattern) {
  try {
    work();
  } catch (error) {
    return checkError(error, type, pattern);
  }
  return checkError(undefined, type, pattern);
}

export async function rejects(promise, type, pattern) {
  const error = await promise.then(
    () => undefined,
    (reason) => reason,
  );
  return checkError(error, type, pattern);
}
