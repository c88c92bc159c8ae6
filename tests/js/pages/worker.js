// Calls an export of the module that a message names, and answers with its result or failure.
self.onmessage = async ({ data: { module, name, args } }) => {
  try {
    postMessage({ result: await (await import(module))[name](...args) });
  } catch (error) {
    postMessage({ failure: error.stack });
  }
};
