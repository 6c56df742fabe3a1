/** Colour maps as tables of 256 sRGB colours. */

import {
  interpolateCividis,
  interpolateInferno,
  interpolateMagma,
  interpolateRdBu,
  interpolateViridis,
} from "d3-scale-chromatic";

export type Rgb = readonly [number, number, number];

/** Blue to orange through the dark, so that on a dark page zero recedes and both signs stand out. */
const ICE_FIRE: Rgb[] = [
  [190, 228, 255],
  [72, 160, 232],
  [40, 92, 152],
  [34, 36, 42],
  [150, 68, 40],
  [236, 128, 56],
  [255, 222, 160],
];

function blend(stops: Rgb[], t: number): Rgb {
  const index = Math.min(stops.length - 2, Math.floor(t * (stops.length - 1)));
  const share = t * (stops.length - 1) - index;
  const mix = (c: 0 | 1 | 2) =>
    Math.round((stops[index]?.[c] ?? 0) * (1 - share) + (stops[index + 1]?.[c] ?? 0) * share);
  return [mix(0), mix(1), mix(2)];
}

export function parseColour(css: string): Rgb {
  const [r = 0, g = 0, b = 0] = css.startsWith("#")
    ? [1, 3, 5].map((at) => parseInt(css.slice(at, at + 2), 16))
    : (css.match(/\d+/g) ?? []).map(Number);
  return [r, g, b];
}

const table = (colourAt: (t: number) => Rgb): Rgb[] => Array.from({ length: 256 }, (_, index) => colourAt(index / 255));
const fromD3 = (interpolate: (t: number) => string) => table((t) => parseColour(interpolate(t)));

export const PALETTES = {
  viridis: fromD3(interpolateViridis),
  magma: fromD3(interpolateMagma),
  inferno: fromD3(interpolateInferno),
  cividis: fromD3(interpolateCividis),
  diverging: table((t) => blend(ICE_FIRE, t)),
  rdbu: fromD3((t) => interpolateRdBu(1 - t)),
};

export type PaletteName = keyof typeof PALETTES;
export const PALETTE_NAMES = Object.keys(PALETTES) as PaletteName[];

/** Signed data always gets a diverging map. */
export const paletteFor = (chosen: PaletteName, signed: boolean): Rgb[] =>
  PALETTES[signed && chosen !== "rdbu" ? "diverging" : chosen];

export const css = ([r, g, b]: Rgb): string => `rgb(${r},${g},${b})`;

/** The page's own colours, for what is drawn rather than styled. They match style.css. */
export const INK = {
  background: "#111317",
  plate: "#1a1d23",
  line: "#3a404b",
  faint: "#8a919e",
  text: "#d9dde4",
  accent: "#7cd4ff",
  nan: "#ff3df2",
} as const;

export const MONOSPACE = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace';
