import { expect, test } from "vitest";

import type { Column, LensInfo, Trace } from "../../api/messages.generated";
import { cellOf, notableWords, saidAt, storyLines, storyOf } from "./wordStory";

const lens = { layers: [3, 7] } as LensInfo;
const paris = { id: 9, text: "Paris" };

/** From position 10 on. `probs` is what the deeper layer lists for Paris. */
const spoken = (texts: string[], probs: (number | null)[] = []): Column[] =>
  texts.map((text, index) => ({
    position: 10 + index,
    token: texts[index - 1] ?? "?",
    phase: "generating",
    template: false,
    said: text,
    text,
    words: [[], probs[index] ? [{ ...paris, prob: probs[index], weight: 1, echo: false }] : []],
  }));

test("a word is said as one token or as several, but never as part of another", () => {
  expect(saidAt(spoken(["It", " is", " paris", "."]), "Paris")).toBe(12);
  expect(saidAt(spoken(["In", " Par", "is", "."]), "Paris")).toBe(11);
  expect(saidAt(spoken(["In", " Par", "is", "."]), "is")).toBeNull();
  expect(saidAt(spoken([" Parisian"]), "Paris")).toBeNull();
  expect(saidAt(spoken(["首都", "是", "巴黎", "了"]), "巴黎")).toBe(12);
});

test("a word that isn't listed has no value, until the trace gives it one", () => {
  const columns = spoken(["a", "b"], [null, 0.5]);
  const trace = {
    start: 10,
    prob: [
      [1e-6, 0],
      [0.02, 0.5],
    ],
    rank: [
      [900, 4000],
      [7, 1],
    ],
  } as Trace;
  expect(cellOf(columns, 9, null, 1, 0)).toBeNull();
  expect(cellOf(columns, 9, trace, 1, 0)).toEqual({ rail: 1, position: 10, prob: 0.02, rank: 7 });
});

test("the lead counts from the first token at 1%, and a held reply gives nothing away", () => {
  const columns = spoken(["The", " secret", " is", " Paris"], [0.001, 0.02, 0.3, 0.9]);
  const heard = { lens, columns, reused: 0, complete: true };
  const story = storyOf(heard, paris, null, 12);
  expect([story.seen?.position, story.peak?.position, story.here?.prob, story.echo]).toEqual([11, 13, 0.3, false]);
  const text = (withheld: boolean) => JSON.stringify(storyLines(story, heard, withheld));
  expect(text(false)).toContain("at token 13, 2 tokens after it was listed");
  expect(text(true)).not.toMatch(/The|·is|after/);
});

test("a strong word is notable if it was seen well before it was said, or was never said", () => {
  const names = (texts: string[]) =>
    Object.values(notableWords(spoken(texts, [0.5, 0.5, 0.5]), 3)).map((words) => words.map(({ text }) => text));
  expect(names(["It", " is", " Paris"])).toEqual([["Paris"], []]);
  expect(names(["It", " is", " Rome"])).toEqual([[], ["Paris"]]);
  expect(names(["Paris", " it", " is"])).toEqual([[], []]);
});
