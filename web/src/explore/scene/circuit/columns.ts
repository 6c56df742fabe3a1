/** How the circuit's tokens share the width and its layers the height. The busy get more room, and idle tokens fold. */

import { range } from "../../../charts/statistics";

/** One token, or a folded run of them. */
export interface Column {
  from: number;
  to: number;
  folded: boolean;
}

export interface TokenNeed {
  /** In pixels: the least that it needs, and what it would like if there is room. */
  width: number;
  wanted: number;
  /** Those that matter most are the last to fold. At Infinity it never does, and at −Infinity it always does. */
  importance: number;
}

const FOLD_WIDTH = 34;
/** A layer without nodes keeps this much of its even share. */
const THINNEST = 0.45;

const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

function cumulative(sizes: number[], start: number, end: number): number[] {
  const scale = (end - start) / (sum(sizes) || 1);
  let at = start;
  return [start, ...sizes.map((size) => (at += size * scale))];
}

function runsAround(kept: number[], length: number): Column[] {
  const columns: Column[] = [];
  for (const at of [...kept.toSorted((a, b) => a - b), length]) {
    const from = columns.at(-1)?.to ?? 0;
    if (from < at) columns.push({ from, to: at, folded: true });
    if (at < length) columns.push({ from: at, to: at + 1, folded: false });
  }
  return columns;
}

/** The columns, and the x at which each token begins, with one more for the end. */
export function shareWidth(needs: TokenNeed[], left: number, right: number): { columns: Column[]; across: number[] } {
  const importance = (at: number) => needs[at]?.importance ?? -Infinity;
  const widthOf = ({ from, folded }: Column) => (folded ? FOLD_WIDTH : (needs[from]?.width ?? 0));
  const fits = (kept: number[]) => sum(runsAround(kept, needs.length).map(widthOf)) <= right - left;
  let kept = range(0, needs.length).filter((at) => importance(at) > -Infinity);
  if (!fits(kept)) {
    const optional = kept.filter((at) => importance(at) < Infinity).sort((a, b) => importance(b) - importance(a));
    kept = kept.filter((at) => importance(at) === Infinity);
    for (const at of optional) {
      if (!fits([...kept, at])) break;
      kept.push(at);
    }
  }
  // A fold of one token saves no room.
  const columns = runsAround(kept, needs.length).map((column) =>
    column.to === column.from + 1 && importance(column.from) > -Infinity ? { ...column, folded: false } : column,
  );
  const extraOf = (column: Column) =>
    column.folded ? 0 : Math.max(0, (needs[column.from]?.wanted ?? 0) - widthOf(column));
  const spare = Math.max(0, right - left - sum(columns.map(widthOf)));
  const granted = Math.min(1, spare / (sum(columns.map(extraOf)) || 1));
  const widths = columns.flatMap((column) => {
    const count = column.to - column.from;
    return new Array<number>(count).fill((widthOf(column) + granted * extraOf(column)) / count);
  });
  return { columns, across: cumulative(widths, left, right) };
}

/** The y at which each layer begins, from the bottom up. `needs` is in pixels, and 0 for a layer without nodes. */
export function shareHeight(needs: number[], bottom: number, top: number): number[] {
  const even = (bottom - top) / needs.length;
  const heights = (least: number) => needs.map((need) => Math.max(least, need));
  let least = even;
  while (least > even * THINNEST && sum(heights(least)) > bottom - top) least -= even / 40;
  return cumulative(heights(least), bottom, top);
}
