/** The cells that have arrived of a result that is too large to hold: those of its page, and of the selection. */

import type { CellValues, SheetPage } from "../../api/messages.generated";
import { range } from "../../charts/statistics";
import { bytesOf, type Result, tensorOf } from "./result";

export interface Word {
  word: string;
  score: number;
}

/** What the server says of all of a quantity's cells, and the cell that stands for each of its boxes. */
export interface Overview extends Omit<SheetPage, "known"> {
  boxes: Uint32Array;
}

export interface Fetched {
  /** Null for a quantity that isn't on show. */
  overview: Overview | null;
  wordsAt(cell: number): Word[];
}

type Sparse = Record<number, number> & { length: number };

function wordsIn({ words }: CellValues): (row: number) => Word[] {
  if (!words) return () => [];
  const [ids, scores, count] = [tensorOf(words.ids).data, tensorOf(words.scores).data, words.ids.shape[1] ?? 0];
  return (row) =>
    range(row * count, (row + 1) * count).flatMap((at) => {
      const id = ids[at] ?? -1;
      return id < 0 ? [] : [{ word: words.vocabulary[id] ?? `#${id}`, score: scores[at] ?? NaN }];
    });
}

/** A cell that hasn't arrived is undefined, which is not the same as having no value. */
export function fetchedCells({ page, selected }: Result, name: string, length: number) {
  const drawn = page && Object.hasOwn(page.sheets, name) ? page.sheets[name] : undefined;
  const read = selected?.example === page?.asked.example ? selected?.values : undefined;
  const parts = [read && Object.hasOwn(read, name) && read[name], drawn?.known].flatMap((part) => part || []);
  const [arrays, words] = [new Map<string, Sparse>(), new Map<number, () => Word[]>()];
  for (const part of parts) {
    const [cells, wordsAt] = [new Uint32Array(bytesOf(part.cells)), wordsIn(part)];
    for (const [kind, packed] of Object.entries({ ...part.marks, values: part.values })) {
      const array = arrays.get(kind) ?? { length };
      new Float32Array(bytesOf(packed)).forEach((value, row) => (array[cells[row] ?? 0] = value));
      arrays.set(kind, array);
    }
    if (part.words) cells.forEach((cell, row) => words.set(cell, () => wordsAt(row)));
  }
  const mark = (kind: string): ArrayLike<number> | null => arrays.get(kind) ?? null;
  const fetched: Fetched = {
    overview: drawn ? { ...drawn, boxes: new Uint32Array(bytesOf(drawn.known.cells)) } : null,
    wordsAt: (cell) => words.get(cell)?.() ?? [],
  };
  return {
    values: mark("values") ?? { length },
    low: mark("low"),
    high: mark("high"),
    significant: mark("significant"),
    rounded: mark("rounded"),
    reach: mark("reach"),
    confirmed: mark("confirmed"),
    fetched,
  };
}
