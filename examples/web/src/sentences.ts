/** The user's text: a sentence a line, where a line "# name" labels those below it. */

export interface Sentence {
  text: string;
  label: string | undefined;
}

export function parseSentences(source: string): Sentence[] {
  const sentences: Sentence[] = [];
  let label: string | undefined;
  for (const line of source.split("\n")) {
    const text = line.trim();
    if (/^#(\s|$)/.test(text)) label = text.slice(1).trim() || undefined;
    else if (text) sentences.push({ text, label });
  }
  return sentences;
}

/** Sorted, so that moving lines about doesn't make another classifier. */
export function labelsOf(sentences: Sentence[]): string[] {
  return [...new Set(sentences.flatMap(({ label }) => label ?? []))].sort();
}
