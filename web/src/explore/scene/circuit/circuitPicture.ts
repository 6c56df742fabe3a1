/**
 * A why's circuit in the model, as plain data. Tokens run across, layers go up, and on each layer's plate the heads
 * stand in front of the neurons. Places are in pixels of the framed view, with a depth; `view.ts` puts them in space.
 */

import type { ImageInfo, ModelInfo, NodeGroup, WhyPart, WhyReport } from "../../../api/messages.generated";
import type { Rgb } from "../../../charts/palettes";
import { colourAt, colourOf, type Scale } from "../../../charts/scale";
import { range } from "../../../charts/statistics";
import { printable, shorten } from "../../../charts/text";
import { partName, quoted, unitOf } from "../../../why/names";
import { type Box, type Callout, placeCallouts, type Xy } from "./callouts";
import { shareHeight, shareWidth, type TokenNeed } from "./columns";
import {
  answerOf,
  type Headline,
  leadOf,
  outcomeOf,
  type Region,
  regionsOf,
  type Word,
  wordsOf,
  wordText,
} from "./ends";
import { FONTS, type Measure } from "./paint/fonts";
import { edgePoints, type Frame, onPlate, type Spot } from "./geometry";
import { RING } from "./paint/glyphs";
import { type Edge, graphOf, meaningOf, type Node } from "./graph";
import { spread } from "./spread";

export interface CircuitInputs {
  report: WhyReport;
  groups: NodeGroup[];
  removed: ReadonlySet<string>;
  /** Whether the run has other edits now, so that the answer is no longer the model's. */
  edited: boolean;
  model: Pick<ModelInfo, "n_layers" | "layers">;
  image: ImageInfo | null;
  scale: Scale;
  /** Of the stage, in pixels at the page's normal text size. */
  width: number;
  height: number;
  measure: Measure;
}

/** What arrives with a later stage grows in, from 0 to 1. */
interface Present {
  presence: number;
}

export interface Glyph extends Present {
  node: Node;
  at: Spot;
  radius: number;
  colour: Rgb;
  removed: boolean;
}

export interface Stroke extends Edge, Present {
  from: Spot;
  to: Spot;
  width: number;
  /** From 0 to 1. */
  strength: number;
  /** Its colour runs from the one to the other. */
  colour: Rgb;
  tip: Rgb;
  /** Whether one of its ends is removed. */
  cut: boolean;
}

export interface Tag extends Present {
  /** Of the node that it stands beside. */
  name: string;
  text: string;
  kind: keyof typeof TAGS;
  offset: Xy;
  width: number;
}

export interface CircuitPicture {
  report: WhyReport;
  frame: Frame;
  words: Word[];
  wordFont: string;
  image: { source: string; box: Box; regions: Region[] } | null;
  glyphs: Glyph[];
  strokes: Stroke[];
  tags: Tag[];
  groups: NodeGroup[];
  answer: Headline & { name: string; at: Spot; colour: Rgb; lead: string };
  outcome: (Headline & Present) | null;
}

export const WORD_HEIGHT = 26;
export const ANSWER_HEIGHT = 44;
export const OUTCOME_GAP = 44;
const WORD_GAP = 16;
const [SMALLEST, LARGEST] = [3, 12];
const WIDEST_EDGE = 14;
const MOST_LARGE_WORDS = 16;
/** Those that say more choose their places first. One is drawn only while there are fewer than `most` labels. */
export const TAGS = {
  group: { order: 0, most: 30, font: FONTS.name },
  main: { order: 1, most: 22, font: FONTS.mainName },
  meaning: { order: 2, most: 20, font: FONTS.name },
  example: { order: 3, most: 18, font: FONTS.lesserName },
  address: { order: 3, most: 18, font: FONTS.address },
};
/** So many of the strongest nodes have their names in larger letters. */
const MAIN_NAMES = 4;
const OUTCOME_ROOM = 190;

function marginsOf(width: number, pictured: boolean) {
  const narrow = width < 560;
  const side = narrow ? 26 : 48;
  const imageWidth = pictured ? Math.round(width * 0.25) : 0;
  return { left: side + (pictured ? imageWidth + 8 : 0), right: narrow ? 10 : 22, top: narrow ? 180 : 138, imageWidth };
}

/** From 0 at the front of the plate to 1 at its back. A dictionary's size isn't known, so its features stand midway. */
function depthOf({ kind, layer, index, site }: WhyPart, { layers }: CircuitInputs["model"]): number {
  const { n_heads = 1, d_mlp = 1, n_experts = 1 } = layers[layer ?? 0] ?? {};
  const counts: Partial<Record<WhyPart["kind"], number>> = { head: n_heads, neuron: d_mlp, expert: n_experts };
  const share = counts[kind] ? ((index ?? 0) + 0.5) / counts[kind] : 0.5;
  return kind === "head" || /attn|resid_pre|resid_mid/.test(site ?? "") ? 0.05 + 0.33 * share : 0.55 + 0.4 * share;
}

const countBy = <T>(items: T[], key: (item: T) => unknown): Map<unknown, number> =>
  items.reduce((counts, item) => counts.set(key(item), (counts.get(key(item)) ?? 0) + 1), new Map<unknown, number>());

function tokenNeeds({ report, width, measure }: CircuitInputs, font: string, pictured: Set<number>): TokenNeed[] {
  const { nodes, edges } = graphOf(report);
  // A culprit with no score is only a dot, and may stand in a fold.
  const counts = countBy(
    nodes.filter(({ score }) => score !== null),
    ({ part }) => part.position,
  );
  const sources = new Set(edges.filter(({ strong }) => strong).map(({ source }) => source));
  const size = (at: number) => Math.abs(report.token_shares[at] ?? 0);
  const asked = report.question.part?.position ?? report.question.position;
  return report.tokens.map((token, at) => {
    const count = counts.get(at) ?? 0;
    const room = count ? Math.min(0.5 * width, 30 + 0.04 * width * (count - 1) ** 0.85) : 0;
    const needed = count > 0 || at === asked || (sources.has(`token@${at}`) && !pictured.has(at));
    // A word reads better with its neighbours.
    const importance = pictured.has(at) ? -Infinity : size(at) + 0.3 * Math.max(size(at - 1), size(at + 1));
    const least = Math.max(0.75 * room, measure(wordText(token), font) + 12);
    return { width: least, wanted: room, importance: needed ? Infinity : importance };
  });
}

function layerNeeds({ report, model, height }: CircuitInputs): number[] {
  const counts = countBy(graphOf(report).nodes, ({ part }) => part.layer);
  return range(0, model.n_layers).map((layer) =>
    counts.has(layer) ? 18 + (height / 70) * Math.min(7, counts.get(layer) ?? 0) : 0,
  );
}

const mainNodes = (nodes: Node[]): Node[] =>
  nodes
    .filter(({ reading }) => reading?.caption_from === "words")
    .sort((a, b) => Math.abs(b.score ?? 0) - Math.abs(a.score ?? 0))
    .slice(0, MAIN_NAMES);

function glyphsOf(inputs: CircuitInputs, frame: Frame, words: Word[], fixed: Map<string, Spot>): Glyph[] {
  const { report, model, scale, removed, groups } = inputs;
  const { nodes, edges } = graphOf(report);
  const bodies = nodes.map((node) => {
    const { position, layer } = node.part;
    const { from = position, to = position + 1 } = words.find((word) => position < word.to) ?? {};
    const depth = depthOf(node.part, model);
    const [[left, y], [right]] = [from, to].map((at) => onPlate(frame, frame.across[at] ?? 0, layer ?? 0, depth)) as [
      Spot,
      Spot,
    ];
    const radius = SMALLEST + (LARGEST - SMALLEST) * Math.sqrt(Math.min(1, Math.abs(node.score ?? 0) / scale.high));
    const reach = radius + (node.culprit ? RING : 0);
    const inset = Math.min(reach + 6, (right - left) / 2);
    return { node, depth, own: radius, name: node.name, left: left + inset, right: right - inset, y, radius: reach };
  });
  const most = Math.abs(edges[0]?.effect ?? 0) || 1;
  const ties = [
    ...edges
      .filter(({ strong }) => strong)
      .map(({ source, target, effect }) => ({ a: source, b: target, strength: Math.sqrt(Math.abs(effect) / most) })),
    ...groups.flatMap(({ nodes: [a = "", ...others] }) => others.map((b) => ({ a, b, strength: 1 }))),
  ];
  const ends = [...fixed].map(([name, [x, y]]) => ({ name, left: x, right: x, y, radius: 0 }));
  const xs = spread([...bodies.toSorted((a, b) => b.own - a.own), ...ends], ties);
  return bodies.map(({ node, name, depth, own, y }) => ({
    node,
    at: [xs.get(name) ?? 0, y, depth],
    radius: own,
    colour: colourOf(scale, node.score ?? 0),
    removed: removed.has(name),
    presence: 1,
  }));
}

/** Its width is its size, so its colour is only its sign. */
export const edgeColour = (scale: Scale, effect: number): Rgb =>
  colourAt({ ...scale, contrast: 1 }, effect > 0 ? 0.84 : 0.16);

/** Edges leave a word, and reach the answer, side by side and in the order of their other ends. */
function strokesOf(inputs: CircuitInputs, spots: Map<string, Spot>, widths: Map<string, number>): Stroke[] {
  const edges = graphOf(inputs.report).edges.filter(({ source, target }) => spots.has(source) && spots.has(target));
  const most = Math.abs(edges[0]?.effect ?? 0) || 1;
  const end = (edge: Edge, near: "source" | "target", far: "source" | "target"): Spot => {
    const [[x, y, depth] = [0, 0, 0], room] = [spots.get(edge[near]), widths.get(edge[near])];
    if (!room) return [x, y, depth];
    const fellows = edges.filter((other) => other[near] === edge[near] && other.strong === edge.strong);
    const place = (each: Edge) => spots.get(each[far])?.[0] ?? 0;
    const rank = fellows.toSorted((a, b) => place(a) - place(b)).indexOf(edge);
    return [x + (rank + 0.5 - fellows.length / 2) * Math.min(4, room / fellows.length), y, depth];
  };
  return edges.toReversed().map((edge) => {
    const strength = Math.abs(edge.effect) / most;
    return {
      ...edge,
      from: end(edge, "source", "target"),
      to: end(edge, "target", "source"),
      width: Math.max(edge.trunk ? 3.6 : 1, WIDEST_EDGE * strength ** 0.45),
      strength,
      colour: edgeColour(inputs.scale, edge.effect),
      tip: colourAt(inputs.scale, Number(edge.effect > 0)),
      cut: inputs.removed.has(edge.source) || inputs.removed.has(edge.target),
      presence: 1,
    };
  });
}

function tagsOf(inputs: CircuitInputs, frame: Frame, glyphs: Glyph[], strokes: Stroke[]): Tag[] {
  const { report, measure, groups, width } = inputs;
  // A group's name stands beside its first node, in place of that node's own.
  const leaders = new Map(
    groups.map(({ name, nodes }) => [glyphs.find(({ node }) => nodes.includes(node.name))?.node.name, name]),
  );
  const main = mainNodes(graphOf(report).nodes);
  const wanted = glyphs
    .map(({ node, at: [x, y], radius }): Callout & Omit<Tag, "offset"> => {
      const [group, meaning] = [leaders.get(node.name), meaningOf(node.reading)];
      const written = node.reading?.caption_from === "words";
      const named = main.includes(node) ? "main" : written ? "meaning" : "example";
      const kind = group ? "group" : meaning ? named : "address";
      const address = node.part.kind === "error" ? "error" : unitOf(node.part).replace(/^neuron /, "");
      const text = group ? shorten(printable(group), 24) : (meaning ?? address);
      // That it fires on its own token says no more than its place does, and among names an address is clutter.
      const idle =
        !group && node.reading && (!meaning || meaning === `on ${quoted(report.tokens[node.part.position] ?? "")}`);
      const length = idle || node.score === null ? 0 : measure(text, TAGS[kind].font) + 4;
      const reach = radius * 1.15 + (node.culprit ? RING : 0);
      return {
        name: node.name,
        text,
        kind,
        at: [x, y],
        radius: reach,
        width: length,
        most: TAGS[kind].most,
        presence: 1,
      };
    })
    .sort((a, b) => TAGS[a.kind].order - TAGS[b.kind].order || b.radius - a.radius);
  const busy = strokes
    .filter(({ strong, bypass }) => strong && !bypass)
    .flatMap(({ from, to }) => edgePoints(from, to, 40));
  const bounds: Box = [frame.across[0] ?? 0, (frame.up.at(-1) ?? 0) - 6, width - 4, (frame.up[0] ?? 0) + WORD_GAP - 2];
  const offsets = placeCallouts(wanted, bounds, busy);
  return wanted.flatMap(({ name, text, kind, width: length, presence }) => {
    const offset = offsets.get(name);
    return offset ? [{ name, text, kind, offset, width: length, presence }] : [];
  });
}

function imageOf({ report, image, scale, height }: CircuitInputs, room: number): CircuitPicture["image"] {
  if (!image) return null;
  const size = Math.min(room / image.width, (0.55 * height) / image.height);
  const [left, bottom] = [14 + (room - size * image.width) / 2, height - 22];
  return {
    source: `data:image/jpeg;base64,${image.preview}`,
    box: [left, bottom - size * image.height, left + size * image.width, bottom],
    regions: regionsOf(report, image, scale),
  };
}

/** After any edit but the culprits' removal, the proof's outcome would be taken for that edit's. */
const editedOtherwise = ({ edited, report, removed }: CircuitInputs): boolean =>
  edited && !(report.proof?.found && report.proof.culprits.every((part) => removed.has(partName(part))));

export const wordsTop = ({ up }: Frame): number => (up[0] ?? 0) + WORD_GAP;

export function circuitPicture(inputs: CircuitInputs): CircuitPicture {
  const { report, model, width, height, measure, scale } = inputs;
  const pictured = new Set(inputs.image?.positions);
  const margins = marginsOf(width, pictured.size > 0);
  const wordFont = report.tokens.length > MOST_LARGE_WORDS || width < 560 ? FONTS.smallWord : FONTS.word;
  const { columns, across } = shareWidth(tokenNeeds(inputs, wordFont, pictured), margins.left, width - margins.right);
  const bottom = Math.max(margins.top + 60, height - WORD_GAP - WORD_HEIGHT - 24);
  const up = shareHeight(layerNeeds(inputs), bottom, margins.top);
  const frame: Frame = { width, height, across, up, recession: Math.min(0.1, 1.3 / model.n_layers) };
  const [words, image] = [wordsOf(report, columns, scale, pictured), imageOf(inputs, margins.imageWidth)];

  const middle = (position: number) => ((across[position] ?? 0) + (across[position + 1] ?? 0)) / 2;
  const [name, headline, outcome] = [graphOf(report).answer, answerOf(report, measure), outcomeOf(report, measure)];
  // Room is kept for the outcome from the start, so that the answer holds still when it comes.
  const furthest = width - 12 - Math.max(OUTCOME_ROOM, outcome?.width ?? 0) - OUTCOME_GAP - headline.width / 2;
  const asked = middle(report.question.part?.position ?? report.question.position);
  const x = Math.max(8 + headline.width / 2, Math.min(furthest, asked));
  const answer = {
    ...headline,
    ...(inputs.edited && { note: "before the edit" }),
    name,
    lead: pictured.size ? "" : leadOf(report, x - headline.width / 2 - 28, measure),
    at: [x, margins.top - 30, 0] as const,
    colour: colourAt(scale, inputs.edited ? 0.5 : 1),
  };

  const [spots, widths] = [new Map<string, Spot>([[name, answer.at]]), new Map([[name, answer.width - 36]])];
  for (const word of words) {
    const [left = 0, right = 0] = [across[word.from], across[word.to]];
    for (const position of range(word.from, word.to))
      spots.set(`token@${position}`, [(left + right) / 2, wordsTop(frame), 0]);
    widths.set(word.name, Math.min(right - left, measure(word.text, wordFont)));
  }
  for (const region of image?.regions ?? []) {
    const [[left, top, right, low] = [0, 0, 0, 0], { box }] = [image?.box, region];
    const centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2] as const;
    spots.set(region.name, [left + centre[0] * (right - left), top + centre[1] * (low - top), 0]);
    widths.delete(region.name);
  }
  const linked = new Set(graphOf(report).edges.flatMap(({ source, target }) => [source, target]));
  const glyphs = glyphsOf(inputs, frame, words, new Map([...spots].filter(([each]) => linked.has(each))));
  for (const { node, at } of glyphs) spots.set(node.name, at);
  const strokes = strokesOf(inputs, spots, widths);
  return {
    ...{ report, frame, words, wordFont, image, glyphs, strokes, answer },
    tags: tagsOf(inputs, frame, glyphs, strokes),
    groups: inputs.groups,
    outcome: outcome && !editedOtherwise(inputs) ? { ...outcome, presence: 1 } : null,
  };
}
