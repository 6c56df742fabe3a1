/** Labels on a 2D canvas over the scene, at a fixed size on screen. One that would collide with another is left out. */

import * as THREE from "three";

import { INK, MONOSPACE } from "../../charts/palettes";
import type { Point, Viewport } from "./layout";
import type { Label } from "./picture";
import { activePictures, type Shown } from "./stage";

const FONT_SIZE = 11.5;
const BAR_WIDTH = 130;
/** Tokens closer than this, in pixels, can't all be named. Then so many are, at even steps. */
const [TIGHTEST, MOST_TOKENS] = [11, 24];

interface Placed {
  label: Label;
  x: number;
  y: number;
  width: number;
  /** Pixels between neighbouring tokens that are named. */
  spacing: number;
  shown: Shown;
}

type Box = [left: number, top: number, right: number, bottom: number];

/** Returns the labels that were drawn. */
export function paintLabels(context: CanvasRenderingContext2D, camera: THREE.Camera, viewport: Viewport): string[] {
  const [width, height, density] = [
    viewport.width / viewport.zoom,
    viewport.height / viewport.zoom,
    (context.canvas.width / viewport.width) * viewport.zoom,
  ];
  context.setTransform(density, 0, 0, density, 0, 0);
  context.clearRect(0, 0, width, height);
  context.font = `${FONT_SIZE}px ${MONOSPACE}`;
  context.textBaseline = "middle";

  const project = (shown: Shown, point: Point) => {
    const { x, y, z } = shown.localToWorld(new THREE.Vector3(...point)).project(camera);
    return { x: ((x + 1) / 2) * width, y: ((1 - y) / 2) * height, inFront: z < 1 };
  };
  const placed = activePictures().flatMap((shown) =>
    shown.labels.flatMap((label): Placed[] => {
      const { x, y, inFront } = project(shown, label.at);
      const spacing = label.next ? Math.abs(project(shown, label.next).x - x) : Infinity;
      const [dx, dy] = label.offset ?? [0, 0];
      const inView = inFront && x > -50 && x < width + 50 && y > -20 && y < height + 20;
      if (!inView) return [];
      const needed = Math.max(...[label.text, label.partner ?? ""].map((text) => context.measureText(text).width));
      const length = Math.min(needed, width - 12); // a long caption is condensed
      return [{ label, shown, spacing, x: x + dx, y: y + dy, width: length }];
    }),
  );
  const crowded = placed.some(({ width: own, spacing }) => own + 3 > spacing);
  const step = Math.ceil(placed.filter(({ label }) => label.next).length / MOST_TOKENS);
  for (const each of placed)
    if (each.spacing < TIGHTEST) each.spacing *= Math.max(step, Math.ceil(TIGHTEST / each.spacing));
  const taken: Box[] = [];
  const drawn: string[] = [];
  for (const each of placed.sort((a, b) => (b.label.priority ?? 0) - (a.label.priority ?? 0))) {
    const slanted = crowded && each.label.next !== undefined;
    const box = boxOf(each, slanted);
    if (taken.some((other) => box[0] < other[2] && box[2] > other[0] && box[1] < other[3] && box[3] > other[1]))
      continue;
    taken.push(box);
    drawn.push(each.label.text);
    draw(context, each, box, slanted);
  }
  return drawn;
}

function boxOf({ label, x, y, width, spacing }: Placed, slanted: boolean): Box {
  const half = Math.min(0.44 * spacing, 12);
  if (slanted) return [x - half, y - 5, x + half, y + 8];
  const left = label.align === "left" ? x : label.align === "right" ? x - width : x - width / 2;
  return [left - 1, y - 6, left + (label.bar === undefined ? width : BAR_WIDTH) + 1, y + 6];
}

function draw(
  context: CanvasRenderingContext2D,
  { label, x, y, shown, spacing, width }: Placed,
  [left, top, right, bottom]: Box,
  slanted: boolean,
): void {
  context.save();
  context.globalAlpha = shown.place().opacity;
  if (label.backed) {
    context.fillStyle = `${INK.background}e6`;
    context.fillRect(left - 2, top - 2, right - left + 4, bottom - top + 3);
  }
  const colour = INK[label.tone ?? "faint"];
  if (label.bar !== undefined) {
    context.fillStyle = INK.plate;
    context.fillRect(left, bottom + 1, BAR_WIDTH, 3);
    context.fillStyle = colour;
    context.fillRect(left, bottom + 1, Math.max(1, BAR_WIDTH * label.bar), 3);
  }
  context.fillStyle = colour;
  context.textAlign = slanted ? "right" : (label.align ?? "center");
  context.translate(x, y - (slanted ? 4 : 0));
  if (slanted) context.rotate(-Math.asin(Math.min(1, Math.max(0.75, FONT_SIZE / spacing)))); // the tighter, the steeper
  context.fillText(label.text, 0, 0, Math.max(1, width));
  context.restore();
}
