/**
 * The difference between two models on one prompt, as a picture for Explore's stage. Layers go up and tokens across, as there.
 * Beside them stands a wall with each layer's heads, for the token in focus, which recedes into the depth.
 */

import type { ComparedPrompt } from "../../api/messages.generated";
import { paint, type Scale } from "../../charts/scale";
import { range, roundStep, windowOf } from "../../charts/statistics";
import { number, shorten, visible } from "../../charts/text";
import { MODEL_HEIGHT, pitchOf, type Point } from "../../explore/scene/layout";
import { COLOUR, emptyPicture, type Picture, type Quad } from "../../explore/scene/picture";
import type { Display } from "../../explore/state/types";
import { type Tensor, tensorsOf } from "../../probe/results/result";
import type { DiffWork } from "../state/types";

const MOST_TOKENS = 24;
const MOST_NUMBERED = 10;
const LINE = 0.14;
/** The shares of the picture's width that the tokens and the gap after them take. The heads have the rest. */
const [TOKENS_SHARE, GAP_SHARE] = [0.7, 0.05];

/** Each layer's rows, from the bottom, and where they lie within its height. */
const ROWS = {
  stream: [{ name: "drift", site: "hook_resid_post", bottom: 0.08, top: 0.86 }],
  blocks: [
    { name: "attn_drift", site: "hook_attn_out", bottom: 0.06, top: 0.44 },
    { name: "mlp_drift", site: "hook_mlp_out", bottom: 0.48, top: 0.86 },
  ],
};

export interface Drift extends Pick<ComparedPrompt, "tokens" | "first"> {
  tensors: Record<string, Tensor>;
  rows: (typeof ROWS)["stream"];
  scale: Scale;
  /** Null for a model with no heads. */
  headScale: Scale | null;
}

/** The ranges hold every token but the attention sinks, so they stay still as the focus moves. */
export function driftOf(
  { drift, tokens, first, sinks }: ComparedPrompt,
  colouring: DiffWork["colouring"],
  display: Display,
): Drift {
  const [tensors, rows] = [tensorsOf(drift), ROWS[colouring]];
  const scaleOf = (quantity: string, names: string[]): Scale => {
    const ordinary = (cell: number) => !sinks.includes(first + (cell % (tokens.length - first)));
    const larger = (most: number, value: number, cell: number) => (value > most && ordinary(cell) ? value : most);
    const most = Math.max(...names.map((name) => tensors[name]?.data.reduce(larger, 0) ?? 0));
    const { palette, contrast } = display;
    return {
      quantity,
      units: "÷ stream's length",
      low: 0,
      high: most || 1,
      mapping: "linear",
      palette,
      contrast,
      threshold: 0,
    };
  };
  const scale = scaleOf(
    "Drift",
    rows.map(({ name }) => name),
  );
  return {
    tokens,
    first,
    tensors,
    rows,
    scale,
    headScale: tensors.head_drift ? scaleOf("Heads", ["head_drift"]) : null,
  };
}

/** `cell` is the index along all axes but the last. Undefined where a layer lacks the part. */
function valueAt({ tensors, first }: Drift, name: string, cell: number, position: number): number | undefined {
  const value = tensors[name]?.data[cell * (tensors[name].shape.at(-1) ?? 0) + position - first];
  return Number.isNaN(value) ? undefined : value;
}

const hitOf = (drift: Drift, title: string, position: number, value: number | undefined) =>
  value === undefined
    ? null
    : {
        title,
        position,
        lines: [
          `token ${position}  ${visible(drift.tokens[position])}`,
          `drift ${number(value)} of the stream's length`,
        ],
      };

function addTokens(
  { sheets, shapes, labels }: Picture,
  drift: Drift,
  position: number,
  left: number,
  right: number,
): void {
  const { rows, first, tokens } = drift;
  const layers = drift.tensors.drift?.shape[0] ?? 1;
  const [start, stop] = windowOf(position - first, tokens.length - first, MOST_TOKENS).map((at) => at + first) as [
    number,
    number,
  ];
  const [pitch, cell] = [pitchOf(layers), (right - left) / (stop - start)];
  const [x, depth] = [(at: number) => left + (at - start) * cell, Math.min(1.4, pitch * 0.5)];
  const rowOf = (row: number) => ({
    layer: Math.floor(row / rows.length),
    ...(rows[row % rows.length] as Drift["rows"][number]),
  });
  const value = (column: number, row: number) => valueAt(drift, rowOf(row).name, rowOf(row).layer, start + column);
  const quads = range(0, layers * rows.length).map((row): Quad => {
    const { layer, bottom, top } = rowOf(row);
    const [low, high] = [(layer + bottom) * pitch, (layer + top) * pitch];
    // Only the front is data. The other faces are grey, so that shading never passes for a value.
    shapes.quad([left, high, 0], [right, high, 0], [right, high, -depth], [left, high, -depth], COLOUR.faint);
    shapes.quad([right, low, 0], [right, high, 0], [right, high, -depth], [right, low, -depth], COLOUR.line);
    return {
      origin: [left, low, 0],
      across: [right - left, 0, 0],
      up: [0, high - low, 0],
      columns: [0, stop - start],
      rows: [row, row + 1],
    };
  });
  const hit = (column: number, row: number) =>
    hitOf(drift, `blocks.${rowOf(row).layer}.${rowOf(row).site}`, start + column, value(column, row));
  sheets.push({ cells: paint(stop - start, quads.length, drift.scale, value), quads, hit });
  shapes.outline(x(position), 0, x(position + 1), MODEL_HEIGHT, 0.03, LINE, COLOUR.accent);
  for (const at of range(start, stop)) {
    const [tone, priority] = at === position ? (["accent", 3] as const) : (["text", 2] as const);
    labels.push({
      text: shorten(visible(tokens[at]), 9),
      at: [x(at + 0.5), 0, 0],
      next: [x(at + 1.5), 0, 0],
      offset: [0, 12],
      tone,
      priority,
    });
  }
  for (const layer of range(0, layers).filter(
    (each) => each % roundStep(layers / MOST_NUMBERED) === 0 || each === layers - 1,
  ))
    labels.push({
      text: `L${layer}`,
      at: [left, (layer + 0.5) * pitch, 0],
      align: "right",
      offset: [-6, 0],
      priority: 1,
    });
}

function addHeads(
  { sheets, labels }: Picture,
  drift: Drift,
  scale: Scale,
  position: number,
  left: number,
  right: number,
): void {
  const [layers = 1, heads = 1] = drift.tensors.head_drift?.shape ?? [];
  const [pitch, across] = [pitchOf(layers), [right - left, 0, -0.6 * (right - left)] satisfies Point];
  const value = (head: number, layer: number) => valueAt(drift, "head_drift", layer * heads + head, position);
  const quads = range(0, layers).map((layer): Quad => ({
    origin: [left, (layer + 0.08) * pitch, 0],
    across,
    up: [0, 0.78 * pitch, 0],
    columns: [0, heads],
    rows: [layer, layer + 1],
  }));
  const hit = (head: number, layer: number) => hitOf(drift, `head ${layer}.${head}`, position, value(head, layer));
  sheets.push({ cells: paint(heads, layers, scale, value), quads, hit });
  const along = (share: number, y: number): Point => [left + share * across[0], y, share * across[2]];
  for (const head of new Set([0, heads - 1]))
    labels.push({ text: String(head), at: along((head + 0.5) / heads, 0), offset: [0, 12], priority: 1 });
  const text = `heads at ${shorten(visible(drift.tokens[position]), 9)}`;
  labels.push({ text, at: along(0.5, MODEL_HEIGHT), offset: [0, -14], tone: "accent", priority: 3 });
}

export function driftPicture(drift: Drift, position: number, width: number): Picture {
  const [picture, left] = [emptyPicture(), -width / 2];
  const right = left + (drift.headScale ? TOKENS_SHARE : 1) * width;
  addTokens(picture, drift, position, left, right);
  if (drift.headScale) addHeads(picture, drift, drift.headScale, position, right + GAP_SHARE * width, width / 2);
  return picture;
}
