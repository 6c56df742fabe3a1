/** The shape of each kind of node, as a polygon about the origin with y down. All have about a unit circle's area. */

import type { WhyPart } from "../../../../api/messages.generated";
import { range } from "../../../../charts/statistics";
import type { Xy } from "../callouts";

const polygon = (corners: number, radius: number, turn = 0): Xy[] =>
  range(0, corners).map((corner) => {
    const angle = (2 * Math.PI * (corner + turn)) / corners;
    return [radius * Math.sin(angle), -radius * Math.cos(angle)];
  });

const CIRCLE = polygon(28, 1);
const OUTLINES: Partial<Record<WhyPart["kind"], Xy[]>> = {
  head: polygon(4, 1.22),
  expert: polygon(4, 1.2, 0.5),
  feature: polygon(6, 1.1),
  error: polygon(3, 1.3),
};

export const outlineOf = (kind: WhyPart["kind"]): Xy[] => OUTLINES[kind] ?? CIRCLE;

/** How far a culprit's ring stands off its node, in pixels. */
export const RING = 3.5;
