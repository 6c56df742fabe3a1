/** The circuit's lettering. The layout measures it, and the painters write in it. */

import { MONOSPACE } from "../../../../charts/palettes";

const SANS = 'system-ui, "Segoe UI", "Liberation Sans", sans-serif';

export const FONTS = {
  answer: `600 28px ${SANS}`,
  outcome: `600 24px ${SANS}`,
  lead: `20px ${SANS}`,
  figure: `15px ${SANS}`,
  caption: `11.5px ${SANS}`,
  mainName: `600 14px ${SANS}`,
  name: `12.5px ${SANS}`,
  lesserName: `11px ${SANS}`,
  address: `10.5px ${MONOSPACE}`,
  word: `14px ${MONOSPACE}`,
  smallWord: `11.5px ${MONOSPACE}`,
};

/** A text's width in pixels. */
export type Measure = (text: string, font: string) => number;

let ruler: OffscreenCanvasRenderingContext2D | null = null;

export const measureText: Measure = (text, font) => {
  ruler ??= new OffscreenCanvas(1, 1).getContext("2d");
  return ruler ? Object.assign(ruler, { font }).measureText(text).width : 0;
};
