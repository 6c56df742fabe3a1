/** Probe's own keys. */

import { cellAt, firstCell, spelled } from "./results/cells";
import { type Graph, measuredSizes, nodesDrawn } from "./results/graph";
import { neighbour } from "./results/grid";
import { asWord, runLine } from "./state/request";
import { methodOf, runningEntry, shownOf, type Shown } from "./state/select";
import type { Keys } from "../shell/workspaces";

const ARROWS: Record<string, [right: number, up: number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};

/** Left and right go along the curve; up and down go through the nodes. */
function inGraph({ entry }: Shown, graph: Graph, right: number, up: number): string | null {
  if (right) {
    const [sizes, { count }] = [measuredSizes(graph), graph];
    const next = right > 0 ? sizes.find((size) => size > count) : sizes.findLast((size) => size < count);
    return next === undefined ? null : `circuit ${next}`;
  }
  const nodes = nodesDrawn(graph);
  const index = nodes.findIndex(({ name }) => name === entry.look.picked);
  const next = index < 0 ? nodes.at(up > 0 ? 0 : -1) : nodes[index + up];
  return next ? `cell ${asWord(next.name)}` : null;
}

/** The first press selects the top cell. On an image, up and down go by a row of patches. */
function move(shown: Shown, right: number, up: number): string | null {
  const { sheet, graph, entry, result } = shown;
  if (graph) return inGraph(shown, graph, right, up);
  if (!sheet?.axes.length) return null;
  const cell = cellAt(sheet, entry.look.cell);
  const across = sheet.layout?.boxes.findIndex((box, _, [first]) => box[1] !== first?.[1]) ?? -1;
  const start = firstCell(result, sheet);
  const next =
    cell === null
      ? start
      : across > 0
        ? neighbour(sheet, cell, right - up * across, 0)
        : neighbour(sheet, cell, right, up);
  return next === null ? null : `cell ${spelled(sheet, next)}`;
}

export const probeKeys: Keys = {
  meanings: [
    ["R", "Run the method"],
    ["Arrows", "Move between cells"],
    ["E", "Open the cell in Explore"],
    ["A", "Ablate it there"],
    ["Esc", "Deselect"],
  ],
  lineFor(key, state) {
    const [shown, method, arrow] = [shownOf(state), methodOf(state), ARROWS[key]];
    if (arrow) return shown && move(shown, ...arrow);
    const selected = shown?.entry.look.cell ?? shown?.entry.look.picked;
    const lines: Record<string, string | null> = {
      r: method && !runningEntry(state) ? runLine(method, state) : null,
      ...(selected && { e: "explore", a: "explore --ablate", Escape: "cell off" }),
    };
    return lines[key] ?? null;
  },
};
