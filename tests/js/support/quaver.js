// By path, as a worker in a browser has no import map.
export * from "../../../dist/js/bindings/js/src/index.js";
