// For `node --test`: the failures, and the line of totals that scripts/test adds up.
export default async function* report(events) {
  const totals = { passed: 0, failed: 0, skipped: 0 };
  for await (const { type, data } of events) {
    if (type === "test:stdout" || type === "test:stderr") yield data.message;
    if (type === "test:pass") totals[data.skip ? "skipped" : "passed"]++;
    if (type !== "test:fail") continue;
    totals.failed++;
    const error = data.details.error.cause ?? data.details.error;
    yield `FAILED ${data.name}\n${error.stack ?? error}\n`;
  }
  yield `${totals.passed} passed, ${totals.failed} failed, ${totals.skipped} skipped\n`;
}
