import { expect, test } from "vitest";

import type { Column, Word } from "../../api/messages.generated";
import { dominantWord, LINGER, litWords, placeWords } from "./cloud";

const word = (id: number, prob: number, more: Partial<Word> = {}): Word => ({
  id,
  text: "w".repeat(2 + (id % 9)),
  prob,
  weight: 1,
  echo: false,
  ...more,
});
const columnsOf = (...lists: Word[][]) =>
  lists.map((words, position) => ({ position, phase: "generating", words: [words] }) as Column);
const rail = { width: 300, smallest: 11, largest: 30, measure: (text: string) => text.length / 2 };

test("a word lingers for a few tokens, and what is read now is never shown with an older strength", () => {
  const columns = columnsOf([word(1, 0.9), word(2, 0.9)], [word(2, 0.01)], [], [], [], []);
  expect(litWords(columns, 1, 0, true).map(({ word, age, strength }) => [word.id, age, strength])).toEqual([
    [1, 1, 0.9],
    [2, 0, 0.01],
  ]);
  expect(litWords(columns, LINGER, 0, true).map(({ word }) => word.id)).toContain(1);
  expect(litWords(columns, LINGER + 1, 0, true).map(({ word }) => word.id)).not.toContain(1);
});

test("damping reorders the words, and the raw view ignores it", () => {
  const columns = columnsOf([word(1, 0.5, { weight: 0.02 }), word(2, 0.1)]);
  const first = (damping: boolean) => litWords(columns, 0, 0, damping)[0]?.word.id;
  expect([first(true), first(false)]).toEqual([2, 1]);
});

test("words never overlap or leave the rail, the strongest is always there, and later tokens change nothing", () => {
  const lists = Array.from({ length: 60 }, (_, at) =>
    Array.from({ length: 6 }, (_, rank) => word((at * 7 + rank * 13) % 41, 0.6 / (1 + rank) ** (1 + (at % 3)))),
  );
  const columns = columnsOf(...lists);
  columns.forEach((_, index) => {
    const lit = litWords(columns, index, 0, true);
    const placed = placeWords(lit, rail);
    expect(placed[0]?.word).toBe(lit[0]?.word);
    expect(placeWords(litWords(columns.slice(0, index + 1), index, 0, true), rail)).toEqual(placed);
    let edge = 0;
    for (const { left, width } of placed.toSorted((a, b) => a.left - b.left)) {
      expect(left).toBeGreaterThanOrEqual(edge);
      edge = left + width;
    }
    expect(edge).toBeLessThanOrEqual(rail.width);
  });
});

test("a calligram needs a word that is no echo to lead at three tokens on end", () => {
  const [unechoed, echo] = [word(1, 0.4), word(2, 0.9, { echo: true })];
  const columns = columnsOf([echo], [echo, unechoed], [echo, unechoed], [echo, unechoed], [echo]);
  expect(dominantWord(columns, 2, true)).toBeNull();
  expect(dominantWord(columns, 3, true)).toMatchObject({ word: unechoed, from: 1, to: 3, age: 0 });
  expect(dominantWord(columns, 4, true)).toMatchObject({ word: unechoed, age: 1 });
});
