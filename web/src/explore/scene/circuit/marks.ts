/** A why's nodes where they stand in an opened layer: each is ringed in its own shape, and named. */

import type { WhyPart, WhyReport } from "../../../api/messages.generated";
import { colourOf, type Scale } from "../../../charts/scale";
import type { Point } from "../layout";
import { COLOUR, type Picture } from "../picture";
import { outlineOf } from "./paint/glyphs";
import { graphOf, meaningOf } from "./graph";
import { nodeHit } from "./hits";

export interface NodeMarks {
  report: WhyReport;
  scales: Record<"heads" | "neurons", Scale>;
  removed: ReadonlySet<string>;
  selected: string | null;
}

const MOST_NAMED = 10;

/** `pointOf` gives null for a part that this picture doesn't show. */
export function markNodes(
  { shapes, labels }: Picture,
  marks: NodeMarks | null,
  radius: number,
  pointOf: (part: WhyPart) => Point | null,
): void {
  if (!marks) return;
  const shown = graphOf(marks.report).nodes.flatMap((node) => {
    const at = pointOf(node.part);
    return at ? [{ node, at }] : [];
  });
  for (const [rank, { node, at }] of [...shown.entries()].reverse()) {
    const [[x, y, z], removed, selected] = [at, marks.removed.has(node.name), marks.selected === node.name];
    const hit = () => nodeHit(marks.report, node, removed);
    const ring = selected ? COLOUR.accent : node.culprit ? COLOUR.highlight : COLOUR.pipe;
    const own = removed
      ? COLOUR.background
      : colourOf(marks.scales[node.part.kind === "head" ? "heads" : "neurons"], node.score ?? 0);
    const layers = [
      [1.55, ring],
      [1.25, COLOUR.background],
      [0.95, own],
    ] as const;
    for (const [size, colour] of layers) {
      const rim = outlineOf(node.part.kind).map(([dx, dy]): Point => [
        x + dx * size * radius,
        y - dy * size * radius,
        z,
      ]);
      rim.forEach((corner, index) => shapes.triangle(at, corner, rim[(index + 1) % rim.length] ?? corner, colour, hit));
    }
    for (const side of removed ? [-radius, radius] : [])
      shapes.ribbon(
        [
          [x - radius, y - side, z],
          [x + radius, y + side, z],
        ],
        radius / 3,
        COLOUR.highlight,
        hit,
      );
    const text = meaningOf(node.reading) ?? (node.part.kind === "head" ? null : `#${node.part.index}`);
    if (text && rank < MOST_NAMED)
      labels.push({
        ...{ text, at: [x - 1.6 * radius, y, z], align: "right", offset: [-5, 0], backed: true },
        tone: selected ? "accent" : "text",
        priority: 6 - rank / MOST_NAMED,
      });
  }
}
