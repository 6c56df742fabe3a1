/** Where everything on the stage is, in its pixels. The scene, the rows and the pointer all read this, so they agree.
 *
 * The projection is oblique: a slab's front face is its box, and its depth runs up and to the right.
 */

import { roundStep } from "../../charts/statistics";
import { keptLayers } from "../state/select";
import type { Bench } from "../state/types";
import type { Point } from "./seam";

export interface Box extends Point {
  width: number;
  height: number;
}

export interface Layout {
  width: number;
  height: number;
  rem: number;
  /** The front of the whole model's stack. Layer 0 is at the bottom. */
  stack: Box;
  pitch: number;
  thickness: number;
  /** How far right a slab's back face lies. */
  depth: number;
  /** Pixels up for each pixel to the right, along the depth. */
  rise: number;
  tray: Box;
  /** Every how many rows there is room for a label. */
  labelEvery: number;
}

/** How the stack is seen: how much of its side shows, as a multiple of the usual, and its `rise`. */
export interface Angle {
  side: number;
  rise: number;
}

export const USUAL_ANGLE: Angle = { side: 1, rise: 0.42 };
const TURN_PIXELS = 200;
const THICKNESS = 0.62;
const MOST_LABELS = 16;
const GHOST_SHIFT = 0.16;

const within = (value: number, low: number, high: number): number => Math.min(high, Math.max(low, value));

/** The angle after a drag. Fronts stay square to the screen, so that the labels and bars keep to their slabs. */
export const turned = ({ side, rise }: Angle, { x, y }: Point): Angle => ({
  side: within(side - x / TURN_PIXELS, 0.05, 1.2),
  rise: within(rise + y / TURN_PIXELS, 0.05, 1),
});

export function layoutOf(width: number, height: number, rem: number, layers: number, angle = USUAL_ANGLE): Layout {
  const side = Math.min(22 * rem, width * 0.36);
  const free = width - side - 1.8 * rem;
  const [depth, rise] = [Math.min(free * 0.15, height * 0.2) * angle.side, angle.rise];
  const [top, bottom] = [depth * rise + 1.7 * rem, height - 2.2 * rem];
  const pitch = Math.max(1, Math.min((bottom - top) / layers, 5 * rem));
  const tall = pitch * layers;
  const trayHeight = Math.min(height * 0.3, 14 * rem);
  return {
    width,
    height,
    rem,
    stack: { x: free * 0.36, y: (top + bottom - tall) / 2, width: free * 0.38, height: tall },
    pitch,
    thickness: Math.min(pitch * THICKNESS, 2.2 * rem),
    depth,
    rise,
    tray: { x: width - side - 0.9 * rem, y: height - trayHeight - 0.7 * rem, width: side, height: trayHeight },
    labelEvery: pitch >= 0.95 * rem ? 1 : roundStep(Math.max((0.95 * rem) / pitch, layers / MOST_LABELS)),
  };
}

export const rowTop = ({ stack, pitch }: Layout, row: number): number => stack.y + stack.height - (row + 1) * pitch;

export const inside = ({ x, y, width, height }: Box, point: Point): boolean =>
  point.x >= x && point.x <= x + width && point.y >= y && point.y <= y + height;

/** The place of the `index`th of `count` layers in the tray. They shrink to fit. */
export function trayCell({ tray, rem }: Layout, index: number, count: number): Box {
  const room = { x: tray.x + 0.6 * rem, y: tray.y + 2.2 * rem, width: tray.width - 1.2 * rem };
  const columns = Math.max(3, Math.ceil(Math.sqrt(count * 1.2)));
  const width = room.width / columns;
  const height = Math.min(3 * rem, (tray.height - 2.7 * rem) / Math.ceil(count / columns));
  return { x: room.x + (index % columns) * width, y: room.y + Math.floor(index / columns) * height, width, height };
}

export interface Slab extends Box {
  depth: number;
  place: "stack" | "ghost" | "held" | "tray";
}

/** A held layer keeps its row open until it is dropped. Without a pointer it waits over the tray. */
export function slabsOf(layout: Layout, bench: Bench, carried: Point | null): Slab[] {
  const { stack, pitch, thickness: height, depth, tray, rem } = layout;
  const [kept, { plan, held, proposal }] = [keptLayers(bench), bench];
  return Array.from({ length: bench.subject.layers }, (_, layer): Slab => {
    if (plan.drop.includes(layer)) {
      const cell = trayCell(layout, plan.drop.indexOf(layer), plan.drop.length);
      const [width, tall] = [cell.width * 0.72, cell.height * 0.56];
      return {
        x: cell.x,
        y: cell.y + cell.height * 0.36,
        width,
        height: tall,
        depth: cell.width * 0.18,
        place: "tray",
      };
    }
    if (layer === held?.layer) {
      const { x, y } = carried ?? { x: tray.x + tray.width * 0.45, y: tray.y + tray.height * 0.62 };
      const [width, tall] = [stack.width * 0.7, Math.max(height, 0.8 * rem)];
      return { x: x - width / 2, y: y - tall / 2, width, height: tall, depth: depth * 0.7, place: "held" };
    }
    const ghost = proposal?.layers.includes(layer);
    const [x, y] = [stack.x + (ghost ? stack.width * GHOST_SHIFT : 0), rowTop(layout, kept.indexOf(layer))];
    return { x, y: y + pitch - height, width: stack.width, height, depth, place: ghost ? "ghost" : "stack" };
  });
}

/** The layer whose bar, front, side or top is at a point. */
export function layerAt(layout: Layout, bench: Bench, { x, y }: Point, slack = 0): number | null {
  const { stack, pitch, depth, rise } = layout;
  const kept = keptLayers(bench);
  const ghost = slabsOf(layout, bench, null).findIndex((slab) => slab.place === "ghost" && inside(slab, { x, y }));
  if (ghost >= 0) return ghost;
  const behind = Math.min(depth, Math.max(0, x - stack.x - stack.width));
  if (x < -slack || x > stack.x + stack.width + depth + slack) return null;
  const row = Math.floor((stack.y + stack.height - y - behind * rise) / pitch);
  const lid = rowTop(layout, kept.length - 1) - Math.min(depth, Math.max(0, x - stack.x)) * rise;
  return (row >= kept.length && y >= lid ? kept.at(-1) : kept[row]) ?? null;
}
