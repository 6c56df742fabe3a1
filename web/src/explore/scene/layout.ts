/** Where things stand. At every level layers go up (y), tokens across (x), and heads or neurons back (−z). */

import type { View } from "../state/types";

export type Point = readonly [x: number, y: number, z: number];

export const FIELD_OF_VIEW = 36;
export const MODEL_HEIGHT = 30;
export const SPINE_GAP = 3.4;
export const SPINE_WIDTH = 1.7;
/** An opened layer and a block's neurons are each smaller than the level above, so that distance can choose the level. */
export const OPENED = { width: 24, height: 13.4, clearance: 7.5 };
export const MICRO = { width: 11, height: 6.4 };
export const CUT_DEPTH = 20;

export interface Viewport {
  width: number;
  height: number;
  /** How much larger than normal the page's text is. */
  zoom: number;
}

/** Pixels kept free for labels: left, right, top, bottom. */
const MARGINS = { 1: [74, 164, 52, 74], 2: [52, 16, 56, 74], 3: [40, 40, 66, 74] } as const;
const NARROW_MARGINS = { 1: [40, 84, 76, 70], 2: [40, 8, 76, 74], 3: [20, 20, 76, 74] } as const;

/** Then the toolbar takes two rows, and the predictions are left to the panel. */
export const isNarrow = ({ width, zoom }: Viewport): boolean => width / zoom < 500;

const marginsOf = (viewport: Viewport, level: View["level"]) => (isNarrow(viewport) ? NARROW_MARGINS : MARGINS)[level];

function usable(viewport: Viewport, level: View["level"]): [number, number] {
  const [{ width, height, zoom }, [left, right, top, bottom]] = [viewport, marginsOf(viewport, level)];
  return [Math.max(80, width - (left + right) * zoom), Math.max(80, height - (top + bottom) * zoom)];
}

/** The width of the token axis with which the model fills the viewport. */
export function modelWidth(viewport: Viewport): number {
  const [width, height] = usable(viewport, 1);
  return Math.round(Math.min(80, Math.max(22, (MODEL_HEIGHT * width) / height - SPINE_GAP - SPINE_WIDTH)));
}

/** Its rows are a few pixels high. Seen at a slant they would blur into each other, so it is drawn flat. */
export const isDeep = (layers: number): boolean => layers > 40;

export const pitchOf = (layers: number): number => MODEL_HEIGHT / layers;
export const layerCentre = (layer: number, layers: number): number => (layer + 0.5) * pitchOf(layers);

export interface Pose {
  target: Point;
  distance: number;
  azimuth: number;
  /** From straight above. */
  polar: number;
}

const radians = (degrees: number) => (degrees * Math.PI) / 180;

export function poseOf(
  { level, layer, cut }: Pick<View, "level" | "layer" | "cut">,
  layers: number,
  viewport: Viewport,
): Pose {
  const [width, height] = usable(viewport, level);
  const [left, right, top, bottom] = marginsOf(viewport, level);
  const spine = SPINE_GAP + SPINE_WIDTH;
  const box =
    level === 1 ? { width: modelWidth(viewport) + spine, height: MODEL_HEIGHT } : level === 2 ? OPENED : MICRO;
  const unitsPerPixel = Math.max(box.width / width, box.height / height);
  const shift = (pixels: number) => (pixels / 2) * viewport.zoom * unitsPerPixel;
  const distance = (unitsPerPixel * viewport.height) / 2 / Math.tan(radians(FIELD_OF_VIEW / 2));
  const [x, y] = [shift(right - left), shift(top - bottom)];
  if (level > 1) return { target: [x, layerCentre(layer, layers) + y, 0], distance, azimuth: 0, polar: radians(90) };
  if (cut !== null)
    return {
      target: [x / 2 + spine / 2, (cut + 1) * pitchOf(layers) - 2, 4],
      distance: distance * 1.06,
      azimuth: 0,
      polar: radians(50),
    };
  const target: Point = [x + spine / 2, MODEL_HEIGHT / 2 + y, 0];
  // No slant takes the output end away from the edge, so it is moved in.
  if (isDeep(layers))
    return { target: [target[0] + shift(40), target[1], 0], distance, azimuth: 0, polar: radians(90) };
  return {
    target,
    distance: distance * 1.03,
    azimuth: radians(-9),
    polar: radians(83),
  };
}

/** A circuit is faced squarely, so that its words stand on a level line. */
export function circuitPose(viewport: Viewport): Pose {
  const { distance } = poseOf({ level: 1, layer: 0, cut: null }, 1, viewport);
  return { target: [0, MODEL_HEIGHT / 2, 0], distance, azimuth: 0, polar: radians(90) };
}

/** The level that a camera distance calls for. Coming out takes a little more than going in, so it never flickers. */
export function levelAt(distance: number, current: View["level"], layers: number, viewport: Viewport): View["level"] {
  const at = (level: View["level"]) => poseOf({ level, layer: 0, cut: null }, layers, viewport).distance;
  const boundary = (outer: 1 | 2) => Math.sqrt(at(outer) * at((outer + 1) as 2 | 3)) * (current > outer ? 1.1 : 0.94);
  return distance > boundary(1) ? 1 : distance > boundary(2) ? 2 : 3;
}
