/** A command line as words and --flags. Quotes keep spaces, and take the escapes of JSON. */

import { Refusal } from "../../api/source";

export interface Word {
  text: string;
  quoted: boolean;
}

// Curly quotes are what a prompt pasted from a document comes in.
const CLOSERS: Record<string, string> = { '"': '"', "'": "'", "“": "”", "‘": "’" };
const ESCAPES: Record<string, string> = { n: "\n", t: "\t", r: "\r", b: "\b", f: "\f", "\\": "\\", '"': '"', "'": "'" };

export function split(line: string): Word[] {
  const words: Word[] = [];
  let at = 0;
  while (at < line.length) {
    const char = line.charAt(at);
    const closer = CLOSERS[char];
    if (/\s/.test(char)) at++;
    else if (closer) at = readQuoted(line, at + 1, closer, words);
    else {
      const text = /^\S+/.exec(line.slice(at))?.[0] ?? char;
      words.push({ text, quoted: false });
      at += text.length;
    }
  }
  return words;
}

function readQuoted(line: string, start: number, closer: string, words: Word[]): number {
  let text = "";
  for (let at = start; at < line.length; at++) {
    const [char, next] = [line.charAt(at), line.charAt(at + 1)];
    if (char === closer && /^\s?$/.test(next)) {
      words.push({ text, quoted: true });
      return at + 1;
    }
    const code = char === "\\" ? /^u[0-9a-f]{4}/i.exec(line.slice(at + 1, at + 6))?.[0] : undefined;
    const escaped = code ? String.fromCharCode(parseInt(code.slice(1), 16)) : char === "\\" ? ESCAPES[next] : undefined;
    text += escaped ?? char;
    if (escaped !== undefined) at += code?.length ?? 1;
  }
  throw new Refusal(`A quote is never closed. End the text with ${closer}.`);
}

/** Edit distance, in which swapping two neighbours counts as one slip. */
function distance(a: string, b: string): number {
  const table = Array.from({ length: a.length + 1 }, (_, i) =>
    Array.from({ length: b.length + 1 }, (_, j) => (i && j ? 0 : i + j)),
  );
  const at = (i: number, j: number) => table[i]?.[j] ?? Infinity;
  table.forEach((row, i) => {
    for (let j = 1; i > 0 && j <= b.length; j++) {
      const swapped = a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1] ? at(i - 2, j - 2) + 1 : Infinity;
      row[j] = Math.min(at(i - 1, j) + 1, at(i, j - 1) + 1, at(i - 1, j - 1) + Number(a[i - 1] !== b[j - 1]), swapped);
    }
  });
  return at(a.length, b.length);
}

/** A sentence naming the nearest known word, with a leading space; empty when none is near. */
export function didYouMean(word: string, known: readonly string[]): string {
  const typed = word.slice(0, 60).toLowerCase();
  const ranked = known.map((name) => ({
    name,
    slips: name.startsWith(typed) ? 0.5 : distance(typed, name.toLowerCase()),
  }));
  const best = ranked.sort((a, b) => a.slips - b.slips)[0];
  return best && best.slips <= (typed.length > 4 ? 2 : 1) ? ` Did you mean \`${best.name}\`?` : "";
}
