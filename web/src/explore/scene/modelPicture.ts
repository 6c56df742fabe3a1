/** Level 1. Each layer is a storey: an attention slab below an MLP slab, with a cell per token. Both leave the spine and
 * rejoin it, and the spine's colour is what the whole block adds for the token in focus. */

import type { Rgb } from "../../charts/palettes";
import { paint, type Scale } from "../../charts/scale";
import { moments, range, roundStep, windowOf } from "../../charts/statistics";
import { number, percent, shorten, signed, unitName, visible } from "../../charts/text";
import type { Candidate } from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import { changeAt, frameEnd, heatAt, inMlp, MODEL_WINDOW, scoreAt } from "../state/select";
import { isIdle, layerLabel } from "../state/stacks";
import type { Loaded } from "../../shell/state/store";
import { isDeep, MODEL_HEIGHT, OPENED, pitchOf, type Point, SPINE_GAP, SPINE_WIDTH } from "./layout";
import {
  COLOUR,
  curve,
  emptyPicture,
  type Hit,
  markFor,
  type Marks,
  type Picture,
  type Quad,
  scoreLine,
  unitOf,
} from "./picture";
import { embeds } from "../../shell/state/traits";

export interface ModelInputs extends Marks {
  loaded: Loaded;
  difference: Batch | undefined;
  /** A why's, in place of the norms. */
  scores: Batch | undefined;
  scale: Scale;
  position: number;
  /** How many positions there will be, so that the columns hold still while tokens arrive. */
  planned: number;
  width: number;
}

const SLABS = [
  { part: 1, block: "attn", name: "attn", site: "hook_attn_out", bottom: 0.06, top: 0.41 },
  { part: 2, block: "mlp", name: "MLP", site: "hook_mlp_out", bottom: 0.45, top: 0.8 },
] as const;
/** A block may lack one of the two. */
const slabsOf = ({ info }: Loaded, layer: number) =>
  SLABS.filter(({ block }) => block !== info.model.layers[layer]?.lacks);
const LINE = 0.1;
const MOST_NUMBERED = 16;
const MOST_NUMBERED_IF_DEEP = 10;

export function columnsOf({ position, planned, width }: Pick<ModelInputs, "position" | "planned" | "width">) {
  const [start, stop] = windowOf(position, planned, MODEL_WINDOW);
  const cell = width / (stop - start);
  return { start, stop, cell, x: (at: number) => -width / 2 + (at - start) * cell };
}

const depthOf = (layers: number) => Math.min(1.4, pitchOf(layers) * 0.5);
const spineLeft = (width: number) => width / 2 + SPINE_GAP;

function valueOf({ loaded, difference, scores }: ModelInputs, layer: number, part: number, position: number): number {
  if (scores) return scoreAt(scores, layer, part, position);
  return difference ? changeAt(difference, layer, part, position) : heatAt(loaded, layer, part, position);
}

function hitAt(inputs: ModelInputs, layer: number, slab: (typeof SLABS)[number] | null, position: number): Hit {
  const { info } = inputs.loaded;
  const value = valueOf(inputs, layer, slab?.part ?? 0, position);
  const others = range(info.n_positions > 1 ? 1 : 0, info.n_positions)
    .filter((at) => !isIdle(info, layer, at))
    .map((at) => valueOf(inputs, layer, slab?.part ?? 0, at));
  const [{ mean, std }, name] = [moments(others), info.model.layers[layer]?.name];
  const reading = inputs.difference ? `change in norm ${signed(value)}` : `norm ${number(value)}`;
  const lines = inputs.scores
    ? [scoreLine(value, inputs.scale)]
    : [
        value === -Infinity ? "no matching token" : `${reading}   z ${signed((value - mean) / (std || 1), 3)}`,
        ...(slab || inputs.difference ? [] : [`stream norm ${number(heatAt(inputs.loaded, layer, 3, position))}`]),
      ];
  return {
    title: slab ? `blocks.${layer}.${slab.site}` : `blocks.${layer}: resid_post − resid_pre`,
    lines: [...(name ? [name] : []), `token ${position}  ${visible(info.tokens[position])}`, ...lines],
    unit: unitOf("layer", layer),
    position,
    block: slab?.block,
  };
}

/** The layers [from, to). The model is drawn in pieces so that they can part around an opened layer. */
export function storeys(inputs: ModelInputs, from: number, to: number): Picture {
  const picture = emptyPicture();
  if (from >= to) return picture;
  const { loaded, position, width, scale } = inputs;
  const { start, stop } = columnsOf(inputs);
  const [count, end] = [stop - start, frameEnd(loaded.info, position)];
  const [pitch, depth] = [pitchOf(loaded.info.model.n_layers), depthOf(loaded.info.model.n_layers)];
  // Two rows of cells for each layer. The extra column is the spine.
  const locate = (column: number, row: number) => ({
    layer: from + Math.floor(row / 2),
    slab: column === count ? null : (SLABS[row % 2] ?? null),
    at: column === count ? position : start + column,
  });
  const cells = paint(count + 1, 2 * (to - from), scale, (column, row) => {
    const { layer, slab, at } = locate(column, row);
    return at > end || isIdle(loaded.info, layer, at) ? null : valueOf(inputs, layer, slab?.part ?? 0, at);
  });
  const quads: Quad[] = [];
  const box = (left: number, right: number, bottom: number, top: number, columns: Quad["columns"], row: number) => {
    quads.push({
      origin: [left, bottom, 0],
      across: [right - left, 0, 0],
      up: [0, top - bottom, 0],
      columns,
      rows: [row, row + 1],
    });
    if (isDeep(loaded.info.model.n_layers)) return;
    // Only the front is data. The other faces are grey, so that shading never passes for a value.
    const face = (a: [number, number], b: [number, number], colour: Rgb) =>
      picture.shapes.quad([...a, 0], [...b, 0], [...b, -depth], [...a, -depth], colour);
    face([left, bottom], [right, bottom], COLOUR.plate);
    face([left, top], [right, top], COLOUR.faint);
    for (const x of [left, right]) face([x, bottom], [x, top], COLOUR.line);
  };
  for (const layer of range(from, to)) {
    const [floor, row] = [layer * pitch, 2 * (layer - from)];
    for (const slab of slabsOf(loaded, layer)) {
      const [bottom, top] = [floor + slab.bottom * pitch, floor + slab.top * pitch];
      box(-width / 2, width / 2, bottom, top, [0, count], row + SLABS.indexOf(slab));
    }
    box(spineLeft(width), spineLeft(width) + SPINE_WIDTH, floor, floor + pitch, [count, count + 1], row);
    drawStorey(picture, inputs, layer);
  }
  const hit = (column: number, row: number) => {
    const { layer, slab, at } = locate(column, row);
    return at > end || isIdle(loaded.info, layer, at) ? null : hitAt(inputs, layer, slab, at);
  };
  picture.sheets.push({ cells, quads, hit });
  return picture;
}

function drawStorey({ shapes, labels }: Picture, inputs: ModelInputs, layer: number): void {
  const { width, position, loaded, selection, highlights } = inputs;
  const layers = loaded.info.model.n_layers;
  const [pitch, { x, cell }, deep] = [pitchOf(layers), columnsOf(inputs), isDeep(layers)];
  const [floor, edge, spine] = [layer * pitch, width / 2, spineLeft(width)];
  const tone =
    selection?.layer === layer ? "accent" : highlights.some((unit) => unit.layer === layer) ? "text" : "faint";
  const step = roundStep(layers / (deep ? MOST_NUMBERED_IF_DEEP : MOST_NUMBERED));
  // Counting down from the top names an encoder-decoder's cross-attention, and not only its self-attention.
  const counted = loaded.info.source_length ? layers - 1 - layer : layer;
  const numbered = counted % step === 0 || layer === layers - 1 || tone !== "faint";
  const { no_attention, has_heads, lacks } = loaded.info.model.layers[layer] ?? {};
  const mixes = no_attention && (!has_heads || lacks === "mlp");
  const uniform = loaded.info.model.layers.every(
    (each) => !each.lacks && Boolean(each.no_attention) === Boolean(no_attention),
  );
  for (const slab of slabsOf(loaded, layer)) {
    const [bottom, top] = [floor + slab.bottom * pitch, floor + slab.top * pitch];
    const [inset, reach] = [(top - bottom) * 0.25, pitch * 0.13];
    const pipes = [
      [bottom + inset, bottom + inset - reach],
      [top - inset, top - inset + reach],
    ] as const;
    for (const [atSlab, atSpine] of deep ? [] : pipes) {
      shapes.ribbon(
        curve([edge, atSlab, 0], [edge + 2, atSlab, 0], [spine - 0.5, atSlab, 0], [spine, atSpine, 0], 4),
        Math.min(LINE, pitch * 0.07) * 0.8,
        COLOUR.pipe,
      );
    }
    const mark = markFor(
      inputs,
      (unit) => unit.layer === layer && (unit.kind === "layer" || inMlp(unit) === (slab.block === "mlp")),
    );
    if (mark) shapes.outline(-edge, bottom, edge, top, 0.02, Math.min(LINE * 1.2, pitch * 0.14), mark);
    if ((layer === layers - 1 || !uniform) && layers <= MOST_NUMBERED) {
      labels.push({
        text: slab.block === "attn" && mixes ? "mixer" : slab.name,
        at: [-edge, (bottom + top) / 2, 0],
        align: "right",
        offset: [-6, 0],
        priority: -1,
      });
    }
  }
  // The strands share one colour, which is that of all the streams together.
  for (const strand of range(1, loaded.info.model.n_streams)) {
    const at = spine + (strand * SPINE_WIDTH) / loaded.info.model.n_streams;
    shapes.rect(at - 0.03, floor, at + 0.03, floor + pitch, 0.02, COLOUR.background);
  }
  // Where pipes have no room, one line leads from a layer that is numbered to its place on the spine.
  if (deep && numbered) {
    const middle = floor + pitch * 0.43;
    shapes.rect(edge, middle - 0.04, spine, middle + 0.04, 0, tone === "accent" ? COLOUR.accent : COLOUR.pipe);
  }
  for (const side of [x(position) - LINE, x(position) + cell])
    shapes.rect(side, floor, side + LINE, floor + pitch, 0.03, COLOUR.accent);

  const marked = [...(selection ? [selection] : []), ...highlights].filter(
    (unit) => unit.layer === layer && unit.kind !== "layer",
  );
  const text = [layerLabel(loaded.info.model, layer), ...new Set(marked.slice(0, 2).map(unitName))].join("  ");
  if (numbered) {
    labels.push({
      text,
      at: [spine + SPINE_WIDTH, floor + pitch / 2, 0],
      align: "left",
      offset: [7, 0],
      tone,
      priority: tone === "faint" ? 1 : 3,
    });
  }
}

/** One layer by itself, narrow enough for the camera of level 2, with its tokens under it. */
export function openedStorey(whole: ModelInputs, layer: number): Picture {
  const inputs = { ...whole, width: OPENED.width - 2 * (SPINE_GAP + SPINE_WIDTH) };
  const picture = storeys(inputs, layer, layer + 1);
  picture.labels.push(...tokensEnd(inputs, layer * pitchOf(inputs.loaded.info.model.n_layers)).labels);
  return picture;
}

/** The input end: a label under each column. */
export function tokensEnd(inputs: ModelInputs, y = 0, z = 0): Picture {
  const picture = emptyPicture();
  const { loaded, position, width, difference } = inputs;
  const { start, stop, cell, x } = columnsOf(inputs);
  for (const at of range(start, Math.min(stop, frameEnd(loaded.info, position) + 1))) {
    const unmatched = difference?.header.aligned?.[at] === null;
    picture.labels.push({
      text: (unmatched ? "∅" : "") + shorten(visible(loaded.info.tokens[at]), 10),
      at: [x(at) + cell / 2, y, z],
      next: [x(at) + 1.5 * cell, y, z],
      offset: [0, 12],
      tone: at === position ? "accent" : "text",
      priority: at === position ? 3 : 2,
    });
  }
  if (start > 0)
    picture.labels.push({
      text: `← ${start}`,
      at: [-width / 2, y, z],
      align: "right",
      offset: [-6, -4],
      priority: 3,
    });
  if (y === 0)
    picture.labels.push({
      text: loaded.info.model.n_streams > 1 ? `${loaded.info.model.n_streams} streams` : "stream",
      at: [spineLeft(width) + SPINE_WIDTH / 2, 0, 0],
      offset: [0, 12],
      priority: 2,
    });
  return picture;
}

/** The output end: what the model predicts after the token in focus. */
export function predictionsEnd({ width, loaded, position }: ModelInputs, predictions: Candidate[] | null): Picture {
  const picture = emptyPicture();
  const [x, top] = [spineLeft(width) + SPINE_WIDTH / 2, MODEL_HEIGHT];
  const tip: Point = [x + 2.6, top + 1.3, 0];
  picture.shapes.ribbon(curve([x, top, 0], [x, top + 1.3, 0], [x, top + 1.3, 0], tip), 0.12, COLOUR.accent);
  picture.shapes.triangle(
    [tip[0], tip[1] + 0.35, 0],
    [tip[0], tip[1] - 0.35, 0],
    [tip[0] + 0.6, tip[1], 0],
    COLOUR.accent,
  );
  const place = (row: number) => ({ at: tip, align: "left" as const, offset: [18, row * 21] as const, priority: 5 });
  const chosen = loaded.info.model.traits.generates ? loaded.info.token_ids[position + 1] : null;
  if (embeds(loaded.info.model)) picture.labels.push({ ...place(0), text: "embedding", tone: "text" });
  predictions?.slice(0, 5).forEach(({ id, token, prob }, row) => {
    const text = `${percent(prob).padStart(6)} ${shorten(visible(token), 12)}`;
    picture.labels.push({ ...place(row), text, bar: prob, tone: id === chosen ? "accent" : "text" });
  });
  return picture;
}
