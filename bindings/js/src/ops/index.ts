export * from "./blockwise.js";
export * from "./dense.js";
export * from "./int8-layers.js";
export * from "./int8-primitives.js";
export * from "./training.js";
