/** One word through a turn: its probability at each layer and token, its peak, and how long before it was said it was seen. */

import type { Column, Trace, Word } from "../../api/messages.generated";
import { tokenAt } from "../state/select";
import type { Heard, Picked } from "../state/types";
import { number, plural, visible } from "../../charts/text";
import { chance, strengthOf } from "../../charts/words";

/** A word counts as seen once some layer gives it this probability. */
export const SEEN = 0.01;

export interface Cell {
  rail: number;
  position: number;
  prob: number;
  /** In the whole vocabulary, where it is known. */
  rank: number | null;
}

/** Without a trace, a cell in which the word isn't listed has no value: it is not zero. */
export function cellOf(columns: Column[], id: number, trace: Trace | null, rail: number, index: number): Cell | null {
  const column = columns[index];
  if (!column) return null;
  const { position } = column;
  const at = position - (trace?.start ?? 0);
  const prob = trace ? trace.prob[rail]?.[at] : column.words[rail]?.find((word) => word.id === id)?.prob;
  return prob === undefined ? null : { rail, position, prob: prob ?? NaN, rank: trace?.rank[rail]?.[at] ?? null };
}

/** Letters that run on into one word. Scripts written without spaces have no such boundary. */
const JOINS = /^(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}])[\p{L}\p{N}\p{M}]/u;

/** The position at which the model first chose the word: as that one token, or spelled in several. Case is ignored. */
export function saidAt(columns: Column[], text: string): number | null {
  const word = text.trim().toLowerCase();
  const pieces = columns.map((column) => column.text.toLowerCase());
  const whole = pieces.join("");
  let offset = 0;
  for (const [index, piece] of pieces.entries()) {
    const start = offset + piece.length - piece.trimStart().length;
    offset += piece.length;
    if (!word || !piece.trim() || !whole.startsWith(word, start)) continue;
    const joined = (at: number) => at > 0 && JOINS.test(whole.charAt(at - 1)) && JOINS.test(whole.charAt(at));
    if (!joined(start) && (piece.trim() === word || !joined(start + word.length)))
      return columns[index]?.position ?? null;
  }
  return null;
}

export interface Story {
  exact: boolean;
  here: Cell | null;
  peak: Cell | null;
  seen: Cell | null;
  said: number | null;
  /** Whether the text already held the word when it was first seen; null where the lists don't say. */
  echo: boolean | null;
  /** The least and the most that damping leaves of it, over the layers that list it. */
  weights: [number, number] | null;
}

const likeliest = (cells: (Cell | null)[]): Cell | null =>
  cells.reduce((best, cell) => (cell && cell.prob > (best?.prob ?? -1) ? cell : best), null);

export function storyOf({ lens, columns }: Heard, word: Picked, trace: Trace | null, position: number): Story {
  const best = columns.map((_, index) =>
    likeliest(lens.layers.map((_layer, rail) => cellOf(columns, word.id, trace, rail, index))),
  );
  const seen = best.find((cell) => cell && cell.prob >= SEEN) ?? null;
  const listed = columns.flatMap(({ words, position: at }) =>
    words.flat().flatMap((each) => (each.id === word.id ? [{ ...each, at }] : [])),
  );
  const weights = [...new Set(listed.map(({ weight }) => weight))];
  // The text only grows, so an echo stays one, and a word that is none yet was none before.
  const when = seen?.position ?? position;
  const echoed = listed.some(({ at, echo }) => echo && at <= when);
  const unechoed = listed.some(({ at, echo }) => !echo && at >= when);
  return {
    exact: trace !== null,
    here: best[position - (columns[0]?.position ?? 0)] ?? null,
    peak: likeliest(best),
    seen,
    said: saidAt(columns, word.text),
    echo: echoed ? true : unechoed ? false : null,
    weights: weights.length ? [Math.min(...weights), Math.max(...weights)] : null,
  };
}

export interface StoryLine {
  name: string;
  text: string;
  /** The token that it is about. */
  position?: number;
}

function saidText({ said, seen, exact }: Story, complete: boolean): string {
  const verb = exact ? "seen" : "listed";
  if (said === null) return complete ? "never, in this reply" : "not so far";
  const lead = seen ? said - seen.position : -1;
  if (lead < 0) return `at token ${said}, without being ${verb} first`;
  return `at token ${said}, ${lead ? `${plural(lead, "token")} after it was ${verb}` : `as soon as it was ${verb}`}`;
}

export function storyLines(story: Story, { lens, columns, complete }: Heard, withheld: boolean): StoryLine[] {
  const { here, peak, seen, said, echo, weights, exact } = story;
  const value = ({ prob, rank, rail }: Cell) => `${chance(prob)}${rank ? `, rank ${rank}` : ""}, L${lens.layers[rail]}`;
  const where = ({ position }: Cell) => `token ${position} ${visible(tokenAt(columns, position, withheld))}`;
  const [least, most] = (weights ?? []).map((weight) => number(weight, 2));
  const unknown = "not among the listed words";
  const damping = least === "1" ? "none" : `× ${least === most ? least : `${least} to ${most}, by layer`}`;
  const echoText = echo ? "yes, in the text" : "no, not in the text";
  return [
    { name: "Here", text: here ? value(here) : unknown },
    // The lists have gaps, so what is found from them alone goes by another name.
    {
      name: exact ? "Peak" : "Peak listed",
      text: peak ? `${value(peak)}, ${where(peak)}` : unknown,
      position: peak?.position,
    },
    {
      name: exact ? "First seen" : "First listed",
      text: seen
        ? `${where(seen)}, L${lens.layers[seen.rail]}`
        : `never ${exact ? "reaches" : "listed at"} ${SEEN * 100}%`,
      position: seen?.position,
    },
    withheld
      ? { name: "Said", text: "held back" }
      : { name: "Said", text: saidText(story, complete), position: said ?? undefined },
    { name: "Echo", text: echo === null ? unknown : `${echoText} ${seen ? `by token ${seen.position}` : "so far"}` },
    { name: "Damping", text: weights ? damping : unknown },
  ];
}

/** A notable word is not from the prompt, is no echo when first seen, and its damped strengths add up to this. */
const NOTABLE = 0.1;

/** The strongest words of a turn that were seen well before they were said, or that were never said. */
export function notableWords(columns: Column[], most: number): { early: Picked[]; unsaid: Picked[] } {
  const found = new Map<number, { word: Word; first: number; strength: number }>();
  const prompted = new Set<number>();
  for (const { words, position, template, phase } of columns) {
    for (const word of words.flat()) if (word.echo && phase === "reading") prompted.add(word.id);
    for (const word of words.flat().filter(({ prob }) => prob >= SEEN)) {
      const entry = found.get(word.id) ?? { word, first: position, strength: 0 };
      // Over the template's own tokens the lens shows much the same in any chat.
      if (!template && !word.echo) entry.strength += strengthOf(word, true);
      found.set(word.id, entry);
    }
  }
  const ranked = [...found.values()]
    .filter(
      ({ word, strength }) =>
        !word.echo && !prompted.has(word.id) && strength >= NOTABLE && !/^[a-z]{1,2}$/i.test(word.text.trim()),
    )
    .sort((a, b) => b.strength - a.strength)
    .slice(0, 20 * most)
    .map(({ word, first }) => {
      const said = saidAt(columns, word.text);
      return { word, lead: said === null ? null : said - first };
    });
  const those = (fits: (lead: number | null) => boolean) =>
    ranked.flatMap(({ word, lead }) => (fits(lead) ? [word] : [])).slice(0, most);
  return { early: those((lead) => lead !== null && lead > 1), unsaid: those((lead) => lead === null) };
}
