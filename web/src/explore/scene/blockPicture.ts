/** Level 3: every neuron of one MLP, or the sources of one head, with an edge for each of the largest contributions. */

import { colourOf, Mark, markOf, paint, type Scale } from "../../charts/scale";
import { largest } from "../../charts/statistics";
import { mlpUnit, number, shorten, signed, visible } from "../../charts/text";
import type { RecordingInfo } from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import { markNodes, type NodeMarks } from "./circuit/marks";
import { MICRO, type Point } from "./layout";
import { COLOUR, curve, emptyPicture, type Hit, markFor, type Marks, type Picture, scoreLine, unitOf } from "./picture";

export interface BlockInputs extends Marks {
  info: RecordingInfo;
  batch: Batch;
  scale: Scale;
  nodes: NodeMarks | null;
}

const EDGES = 12;
const SOURCES = 20;
const CLEAR_OF_MINIMAP = 0.88;
const FIGURES = 10;
const [LEFT, BOTTOM, TOP] = [-MICRO.width / 2, -MICRO.height / 2, MICRO.height / 2];
const STREAM_Y = TOP - 0.15;
const LIFT = 0.03;

const before = ({ model, overridden }: RecordingInfo, layer: number, ...outputs: (string | number)[]) =>
  outputs.some((output) => overridden?.includes(`${layer}.${output}`))
    ? ", before an edit of its output"
    : model.layers[layer]?.rescaled
      ? ", before the block rescales it"
      : "";

function part({ header, data }: Batch, index: number): Float32Array {
  const width = header.shape[1] ?? 0;
  return data.subarray(index * width, (index + 1) * width);
}

/** The stream that the edges write to, as a rail along the top. */
function drawStream({ shapes, labels }: Picture, caption: string): void {
  shapes.rect(LEFT, STREAM_Y, -LEFT, STREAM_Y + 0.05, 0, COLOUR.pipe);
  labels.push({ text: caption, at: [0, STREAM_Y, 0], offset: [0, -16], tone: "text", priority: 9 });
}

const rising = (from: Point, x: number): Point[] => {
  const middle = (from[1] + STREAM_Y) / 2;
  return curve(from, [from[0], middle, 0.5], [x, middle, 0.5], [x, STREAM_Y - 0.5, LIFT], 20).concat([
    [x, STREAM_Y, LIFT],
  ]);
};

export function neuronsPicture(inputs: BlockInputs): Picture {
  const { info, batch, scale, selection, highlights } = inputs;
  const [layer, position, comparing] = [
    batch.query?.layer ?? 0,
    batch.query?.position ?? 0,
    Boolean(batch.query?.against),
  ];
  const [activations, scores, contributions] = [part(batch, 0), part(batch, 1), part(batch, 2)];
  const [count, room] = [activations.length, MICRO.height * 0.64];
  const kind = mlpUnit(info.model.layers[layer]);
  const scored = Boolean(batch.query?.why);
  const drawn = scored ? contributions : kind === "expert" ? activations : scores;
  const across = Math.ceil(Math.sqrt((count * MICRO.width) / room) / 8) * 8;
  const [rows, cell] = [Math.ceil(count / across), MICRO.width / across];
  const centre = (neuron: number): Point => [
    LEFT + ((neuron % across) + 0.5) * cell,
    BOTTOM + (Math.floor(neuron / across) + 0.5) * cell,
    LIFT,
  ];
  const hit = (neuron: number): Hit => ({
    title: `${kind} ${layer} ${neuron}`,
    lines: [
      `token ${position}  ${visible(info.tokens[position])}`,
      `${comparing ? "change" : kind === "expert" ? "routing weight" : "activation"} ${number(activations[neuron])}   z ${signed(scores[neuron] ?? NaN, 3)}`,
      scored
        ? scoreLine(contributions[neuron], scale)
        : `${comparing ? "change in " : ""}contribution ${number(contributions[neuron])}`,
    ],
    unit: unitOf(kind, layer, neuron),
    position,
    block: "mlp",
  });

  const picture = emptyPicture();
  picture.sheets.push({
    cells: paint(across, rows, scale, (column, row) => drawn[row * across + column]),
    quads: [
      {
        origin: [LEFT, BOTTOM, 0],
        across: [MICRO.width, 0, 0],
        up: [0, rows * cell, 0],
        columns: [0, across],
        rows: [0, rows],
      },
    ],
    round: true,
    hit: (column, row) => (row * across + column < count ? hit(row * across + column) : null),
  });
  const { shapes, labels } = picture;
  const shown = largest(contributions, EDGES).filter((neuron) => markOf(scale, drawn[neuron] ?? NaN) >= Mark.clipped);
  const most = Math.abs(contributions[shown[0] ?? 0] ?? 1);
  shown
    .sort((a, b) => (a % across) - (b % across))
    .forEach((neuron, slot) => {
      const [x, size] = [LEFT + ((slot + 0.5) / shown.length) * MICRO.width, contributions[neuron] ?? 0];
      shapes.ribbon(
        rising(centre(neuron), x),
        0.008 + (0.06 * Math.abs(size)) / most,
        colourOf(scale, drawn[neuron] ?? 0),
        () => hit(neuron),
      );
      shapes.disc(centre(neuron), Math.max(cell * 0.46, 0.06), colourOf(scale, drawn[neuron] ?? 0), () => hit(neuron));
      const place = { at: [x, STREAM_Y, LIFT] as Point, backed: true, priority: 2 + Math.abs(size) / most };
      const [name, figure] = [`#${neuron}`, (comparing || scored ? signed : number)(size, 3)];
      labels.push(
        { ...place, text: name, partner: figure, offset: [0, 16] },
        { ...place, text: figure, partner: name, offset: [0, 31], tone: "text" },
      );
    });
  for (const unit of [...highlights, ...(selection ? [selection] : [])].filter(
    (each) => each.kind === kind && each.layer === layer,
  )) {
    const [[x, y], reach, chosen] = [centre(unit.index), cell * 0.5 + 0.03, unit === selection];
    shapes.outline(
      x - reach,
      y - reach,
      x + reach,
      y + reach,
      LIFT * 2,
      0.022,
      chosen ? COLOUR.accent : COLOUR.highlight,
    );
    labels.push({
      text: `#${unit.index}`,
      at: [x + reach, y, LIFT],
      align: "left",
      offset: [6, 0],
      backed: true,
      tone: chosen ? "accent" : "text",
      priority: 5,
    });
  }
  markNodes(picture, inputs.nodes, 0.06, (own) =>
    own.kind === kind && own.layer === layer && own.position === position ? centre(own.index ?? 0) : null,
  );
  labels.push({
    text: `${kind} 0 is at the bottom left; ${across} to a row, ${count} in all`,
    at: [0, BOTTOM, 0],
    offset: [0, 14],
  });
  const routing = `${comparing ? "Change in where" : "Where"} layer ${layer} routes ${shorten(visible(info.tokens[position]), 14)}: each expert's weight`;
  drawStream(
    picture,
    scored
      ? `${scale.quantity} of layer ${layer}'s ${kind}s at ${shorten(visible(info.tokens[position]), 14)}: activation × linearised gradient`
      : kind === "expert"
        ? routing
        : `${comparing ? "Change in what" : "What"} layer ${layer}'s neurons write at ${shorten(visible(info.tokens[position]), 14)}: ‖activation × W_out‖${before(info, layer, "mlp")}`,
  );
  return picture;
}

export function sourcesPicture(inputs: BlockInputs): Picture {
  const { info, batch, scale } = inputs;
  const [layer, head, position] = [batch.query?.layer ?? 0, batch.query?.head ?? 0, batch.query?.position ?? 0];
  const [weights, contributions, comparing] = [part(batch, 0), part(batch, 1), Boolean(batch.query?.against)];
  const scored = Boolean(batch.query?.why);
  const reach =
    Math.max(
      position,
      weights.findLastIndex((weight) => weight !== -Infinity),
    ) + 1;
  const keys =
    reach <= SOURCES
      ? Array.from({ length: reach }, (_, key) => key)
      : largest(contributions, SOURCES).sort((a, b) => a - b);
  const most = Math.abs(contributions[largest(contributions, 1)[0] ?? 0] ?? 0) || 1;
  const pitch = Math.min(1.2, (MICRO.width * (reach > SOURCES ? CLEAR_OF_MINIMAP : 1)) / Math.max(1, keys.length));
  const picture = emptyPicture();
  const { shapes, labels } = picture;
  const [floor, figured] = [BOTTOM + 0.25, largest(contributions, FIGURES)];

  keys.forEach((key, slot) => {
    const [weight, size] = [weights[key] ?? NaN, contributions[key] ?? NaN];
    const [x, share] = [(slot + 0.5 - keys.length / 2) * pitch, Number.isFinite(size) ? Math.abs(size) / most : 0];
    const [top, half] = [floor + 0.03 + share * MICRO.height * 0.48, pitch * 0.38];
    const hit = (): Hit => ({
      title: `head ${layer}.${head}`,
      lines: [
        `${position} ${visible(info.tokens[position])}  →  ${key} ${visible(info.tokens[key])}`,
        `${comparing ? "change in " : ""}weight ${number(weight)}`,
        scored ? scoreLine(size, scale) : `${comparing ? "change in " : ""}contribution ${number(size)}`,
      ],
      unit: weight === -Infinity ? unitOf("head", layer, head) : unitOf("edge", layer, head, key),
      position,
      block: "attn",
    });
    const drawn = scored ? size : weight;
    shapes.rect(x - half, floor - 0.4, x + half, floor, 0, COLOUR.background, hit); // a low bar is reached by its label
    shapes.rect(x - half, floor, x + half, top, 0, Number.isFinite(drawn) ? colourOf(scale, drawn) : COLOUR.line, hit);
    if (markOf(scale, drawn) >= Mark.clipped)
      shapes.ribbon(rising([x, top, LIFT], x * 0.12), 0.012 + 0.1 * share, colourOf(scale, drawn), hit);
    const mark = markFor(
      inputs,
      (unit) => unit.kind === "edge" && unit.layer === layer && unit.index === head && unit.key === key,
    );
    if (mark) shapes.outline(x - half, floor, x + half, top, LIFT, 0.025, mark);
    // Among chosen sources, only its position tells a token from another like it.
    const token = visible(info.tokens[key]);
    const text = reach <= SOURCES ? shorten(token, 12) : `${key} ${shorten(token, 7)}`;
    labels.push({
      text,
      at: [x, floor, 0],
      next: [x + pitch, floor, 0],
      offset: [0, 12],
      tone: key === position ? "accent" : "text",
      priority: 2,
    });
    if (share > 0.02 && figured.includes(key))
      labels.push({
        text: (comparing || scored ? signed : number)(size, 3),
        at: [x, top, 0],
        offset: [0, -11],
        tone: "text",
        backed: true,
        priority: 2 + share,
      });
  });
  const which = reach <= SOURCES ? "" : `, the ${keys.length} largest`;
  drawStream(
    picture,
    scored
      ? `What head ${layer}.${head} contributes at ${shorten(visible(info.tokens[position]), 14)}, by the tokens that matter most to it`
      : `${comparing ? "Change in what" : "What"} head ${layer}.${head} copies to ${shorten(visible(info.tokens[position]), 14)}: ‖weight × v W_O‖${before(info, layer, "attn", head)}${which}`,
  );
  return picture;
}
