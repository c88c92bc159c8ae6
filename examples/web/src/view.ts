/** Draws the page. The user's text only ever becomes text nodes. */
import type { Answer } from "./workbench.js";

export function find<T extends Element>(id: string, type: new () => T): T {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no #${id}`);
  return element;
}

export function setText(id: string, text: string): void {
  find(id, Element).textContent = text;
}

export function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

/** Without `done` there is no bar, and with a `total` of 0 an indeterminate one. */
export function showStatus(text: string, done?: number, total = 0): void {
  const bar = find("progress", HTMLProgressElement);
  setText("status", text);
  bar.hidden = done === undefined;
  if (total) bar.value = (done ?? 0) / total;
  else bar.removeAttribute("value");
}

function scoredRow(text: string, tag: string, score: number, figure: string): HTMLLIElement {
  const span = (className: string, textContent: string): HTMLSpanElement =>
    Object.assign(document.createElement("span"), { className, textContent, dir: "auto" });
  const row = document.createElement("li");
  row.append(span("text", text), span("tag", tag), span("figure", figure));
  row.style.setProperty("--score", `${Math.max(score, 0) * 100}%`);
  return row;
}

export function showAnswer(answer: Answer | undefined): void {
  const { matches = [], guesses = [] } = answer ?? {};
  find("matches", HTMLOListElement).replaceChildren(
    ...matches.map(({ text, label = "", similarity }) =>
      scoredRow(text, label, similarity, similarity.toFixed(2)),
    ),
  );
  find("guesses", HTMLOListElement).replaceChildren(
    ...guesses.map(({ label, probability }) =>
      scoredRow(label, "", probability, `${(probability * 100).toFixed(0)}%`),
    ),
  );
  setText("timing", answer ? `answered in ${answer.milliseconds.toFixed(0)} ms` : "");
}

/** The curve's box is 100 by 100, stretched to fit. */
export function showLosses(losses: number[]): void {
  const top = losses.reduce((a, b) => Math.max(a, b), 0) || 1;
  const last = losses.at(-1);
  const points = losses.map(
    (loss, index) =>
      `${(100 * index) / Math.max(losses.length - 1, 1)},${100 - (100 * loss) / top}`,
  );
  find("curve", SVGPolylineElement).setAttribute("points", points.join(" "));
  setText("top-loss", last === undefined ? "" : top.toFixed(2));
  setText(
    "loss",
    last === undefined ? "not trained" : `step ${losses.length}, loss ${last.toPrecision(3)}`,
  );
}
