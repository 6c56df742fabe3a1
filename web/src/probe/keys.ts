/** Probe's own keys. */

import { cellAt, spelled, topCells } from "./results/cells";
import { circuitOf, openingSize } from "./results/circuit";
import { neighbour } from "./results/grid";
import { kindOf, valuesOf } from "./results/result";
import { runLine } from "./state/request";
import { methodOf, runningEntry, shownOf, type Shown } from "./state/select";
import type { Keys } from "../shell/workspaces";

const ARROWS: Record<string, [right: number, up: number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
};

/** Left and right go along the curve; up and down go through the nodes. */
function inCircuit({ result, entry }: Shown, right: number, up: number): string | null {
  const { count, edges } = circuitOf(result, entry.look.size ?? openingSize(result));
  if (right) {
    const sizes = [...valuesOf(result, "size")];
    const next = right > 0 ? sizes.find((size) => size > count) : sizes.findLast((size) => size < count);
    return next === undefined ? null : `circuit ${next}`;
  }
  const used = new Set(edges.flatMap((edge) => [edge.from, ...edge.to]));
  const nodes = result.facts.nodes.filter((node) => used.has(node));
  const index = nodes.findIndex(({ name }) => name === entry.look.picked);
  const next = index < 0 ? nodes.at(up > 0 ? 0 : -1) : nodes[index + up];
  return next ? `cell ${next.name}` : null;
}

/** The first press selects the top cell. On an image, up and down go by a row of patches. */
function move(shown: Shown, right: number, up: number): string | null {
  const { sheet, entry, result } = shown;
  if (kindOf(result) === "circuit") return inCircuit(shown, right, up);
  if (!sheet?.axes.length) return null;
  const cell = cellAt(sheet, entry.look.cell);
  const across = sheet.layout?.boxes.findIndex((box, _, [first]) => box[1] !== first?.[1]) ?? -1;
  const start = kindOf(result) === "lens" ? sheet.values.length - 1 : (topCells(sheet)[0] ?? 0);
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
