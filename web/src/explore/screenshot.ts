/** The scene with its labels, caption and legends, as one PNG that can stand alone. */

import { editsInWords } from "./state/recordings";
import { paintColourBar, TICKS, tickText } from "../charts/colourBar";
import { INK, MONOSPACE } from "../charts/palettes";
import type { State } from "../shell/state/store";
import { captionOf, scalesOf } from "./legends";

const FOOTER = 76;
const BAR = 256;
const GAP = 130;

/** Call it in the task that drew the frame: after that, a WebGL canvas reads as blank. */
export function captureStage(layers: (HTMLCanvasElement | null)[], state: State): Promise<Blob> {
  const [width, height] = [layers[0]?.clientWidth ?? 0, layers[0]?.clientHeight ?? 0];
  const scales = scalesOf(state);
  const whole = Math.max(width, scales.length * (BAR + GAP));
  const canvas = new OffscreenCanvas(whole * devicePixelRatio, (height + FOOTER) * devicePixelRatio);
  const context = canvas.getContext("2d") as unknown as CanvasRenderingContext2D;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.fillStyle = INK.background;
  context.fillRect(0, 0, whole, height + FOOTER);
  for (const layer of layers) if (layer) context.drawImage(layer, 0, 0, width, height);
  context.font = `11px ${MONOSPACE}`;
  const write = (text: string, x: number, y: number, colour: string, align: CanvasTextAlign = "left") => {
    Object.assign(context, { fillStyle: colour, textAlign: align });
    context.fillText(text, x, y, whole - 48);
  };
  write([captionOf(state), ...(state.loaded ? editsInWords(state.loaded.info) : [])].join("; "), 24, 20, INK.text);
  scales.forEach((scale, index) => {
    const left = 24 + index * (BAR + GAP);
    write(`${scale.quantity} (${scale.units})`, left, height + 16, INK.text);
    paintColourBar(context, scale, left, height + 23, BAR, 10);
    for (const place of TICKS) write(tickText(scale, place), left + place * BAR, height + 46, INK.faint, "center");
    write(scale.note ?? "", left, height + 63, INK.faint);
  });
  return canvas.convertToBlob({ type: "image/png" });
}
