/** Level 2's matrices: a square for each head that faces the viewer, with queries running down and keys across. */

import { range } from "../../charts/statistics";
import { hasManyHeads, LANES } from "../state/select";
import type { Stretch } from "../state/stacks";
import { OPENED } from "./layout";
import { COLOUR, isHead, markFor, type Marks, type Picture, type Quad } from "./picture";

export interface GridInputs extends Marks {
  layer: number;
  heads: number;
  /** Those that have a lane of arcs. */
  lanes: number[];
  /** Of each matrix. */
  queries: number;
  /** Those of its rows and columns that are drawn. */
  rows: Stretch;
  columns: Stretch;
}

const [RIGHT, BOTTOM] = [OPENED.width / 2, -OPENED.height / 2];

const WIDEST = 9.8;

/** Where the lanes end and the matrices begin, and of many heads how many stand in a row. Its name needs room too. */
export function divideOf(heads: number): { lanes: number; left: number; inRow: number | null } {
  if (!hasManyHeads(heads)) return { lanes: 4.2, left: 4.7, inRow: null };
  const inRow = heads > 5 * LANES ? LANES : LANES / 2;
  const left = RIGHT - Math.min(WIDEST, (inRow * OPENED.height) / Math.ceil(heads / inRow));
  return { lanes: left - 1.8, left, inRow };
}

/** Of many heads, a row is named as a whole, and those that have lanes are framed. */
export function headGrid({ shapes, labels }: Picture, inputs: GridInputs): Quad[] {
  const { layer, heads, lanes, queries, columns } = inputs;
  const [many, { left, inRow }] = [hasManyHeads(heads), divideOf(heads)];
  const pitchFor = (across: number) => Math.min((RIGHT - left) / across, OPENED.height / Math.ceil(heads / across));
  const best = range(1, heads + 1).reduce((so, count) => (pitchFor(count) > pitchFor(so) ? count : so));
  const across = inRow ?? best;
  const [pitch, rows] = [pitchFor(across), Math.ceil(heads / across)];
  const [size, rise] = [pitch * 0.92, Math.min(pitch * (many ? 1.35 : 1.2), OPENED.height / rows)];
  return range(0, heads).map((head) => {
    const [x, y] = [left + (head % across) * pitch, BOTTOM + Math.floor(head / across) * rise];
    const [mark, laned] = [markFor(inputs, isHead(layer, head)), many && lanes.includes(head)];
    shapes.outline(
      x,
      y,
      x + size,
      y + size,
      0,
      mark ? 0.05 : laned ? 0.03 : 0.015,
      mark ?? (laned ? COLOUR.pipe : COLOUR.line),
    );
    const tone = mark === COLOUR.accent ? "accent" : laned ? "text" : "faint";
    const corner = { at: [x + size, y + size, 0], align: "right", offset: [-3, 9], tone } as const;
    if (!many) labels.push({ ...corner, text: `${layer}.${head}`, priority: 0 });
    else if (mark) labels.push({ ...corner, text: String(head), backed: true, priority: 4 });
    if (many && head % across === 0) {
      const text = `${head}–${Math.min(heads, head + across) - 1}`;
      labels.push({ text, at: [x, y + size / 2, 0], align: "right", offset: [-5, 0], tone: laned ? "text" : "faint" });
    }
    return {
      origin: [x, y + size, 0],
      across: [size, 0, 0],
      up: [0, -size, 0],
      columns,
      rows: [head * queries + inputs.rows[0], head * queries + inputs.rows[1]],
    };
  });
}
