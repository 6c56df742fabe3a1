/** An encoder-decoder is one stack over one sequence, in which each layer works on the source's tokens or the decoder's. */

import type { ModelInfo, RecordingInfo } from "../../api/messages.generated";

/** From the first position to one past the last. */
export type Stretch = [from: number, to: number];

/** Its number, with its stack and block in an encoder-decoder, as in "9 · dec 0 cross". */
export function layerLabel({ layers }: Pick<ModelInfo, "layers">, layer: number): string {
  const name = layers[layer]?.name;
  return name ? `${layer} · ${name}` : String(layer);
}

/** The tokens that a layer works at, and those that it attends to. In any other model both are all. */
export function sidesOf({ model, source_length }: RecordingInfo, layer: number): { queries: Stretch; keys: Stretch } {
  const role = model.layers[layer]?.role;
  const [source, decoder]: [Stretch, Stretch] = [
    [0, source_length],
    [source_length, Infinity],
  ];
  if (!role) return { queries: [0, Infinity], keys: [0, Infinity] };
  return { queries: role === "encoder" ? source : decoder, keys: role === "decoder" ? decoder : source };
}

export function isIdle(info: RecordingInfo, layer: number, position: number): boolean {
  const [from, to] = sidesOf(info, layer).queries;
  return position < from || position >= to;
}

/** Which of some tokens in a row lie in a stretch, as indices. All of them, if none does. */
export function indicesIn(positions: number[], [from, to]: Stretch): Stretch {
  const inside = positions.map((position) => position >= from && position < to);
  return inside.includes(true) ? [inside.indexOf(true), inside.lastIndexOf(true) + 1] : [0, positions.length];
}
