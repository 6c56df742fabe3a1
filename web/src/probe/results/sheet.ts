/** One quantity of a result, for one example or their mean, as cells with addresses. Every picture is drawn from one. */

import { range } from "../../charts/statistics";
import { oneLine, visible } from "../../charts/text";
import type { Quantity } from "./quantities";
import { examplesIn, factsOf, kindOf, type Layout, meanOver, pick, type Result, type Tensor, valuesOf } from "./result";

export interface Axis {
  name: string;
  labels: string[];
  /** What commands call each entry: a layer's or head's real number, a position, a strength. */
  numbers: number[];
  /** Whose tokens the labels are, where that could be mistaken. */
  note?: string;
}

export interface Sheet {
  quantity: Quantity;
  form: "number" | "curve" | "grid" | "tokens" | "image";
  /** Null for the mean over examples. */
  example: number | null;
  /** Whether there is such a mean. Prompts differ, so a map over tokens has none. */
  averages: boolean;
  axes: Axis[];
  values: Float32Array;
  low: Float32Array | null;
  high: Float32Array | null;
  /** 1 where the mean differs from zero, allowing for the number of cells. Null if that wasn't tested. */
  significant: Float32Array | null;
  /** 1 where the model's rounding could explain the effect. Null in full precision. */
  rounded: Float32Array | null;
  /** For prompts that don't match token for token, the most that patching can reach at each cell's layer. */
  reach: Float32Array | null;
  /** The entries of the last axis that are attention sinks. */
  sinks: Set<number>;
  /** On an image: each cell's box and crop. */
  layout: Layout | null;
}

const NUMBERED = ["layer", "head", "neuron", "expert", "position", "strength"];

/** A sweep's tokens are those of the prompt that it ran. */
const tokensNote = ({ facts: { direction } }: Result): string | undefined =>
  direction ? `of the ${direction === "denoise" ? "corrupt" : "clean"} prompt` : undefined;

function axisOf(result: Result, name: string, size: number, example: number | null): Axis {
  const indices = range(0, size);
  const own = example === null ? undefined : result.facts.example_labels[name]?.[example];
  const given = own ?? result.labels[name] ?? indices.map(String);
  const sweep = kindOf(result) === "sweep";
  if (name === "pos" || (name === "key" && !sweep)) {
    const positions = name === "pos" && result.tensors.position;
    const numbers = positions ? [...pick(positions, "example", example ?? 0).data] : indices;
    const tokens = name === "pos" ? (result.labels.pos ?? []) : factsOf(result, example).tokens;
    return { name, numbers, labels: numbers.map((at, index) => `${at} ${visible(tokens[index])}`) };
  }
  if (name === "region") return { name, numbers: indices, labels: indices.map(String) };
  const read = given.map(parseFloat);
  const numbered = (NUMBERED.includes(name) || name === "key") && read.every(Number.isFinite);
  const token = (label: string) => label.replace(/^(\S+ )(.*)/s, (_, at: string, text: string) => at + visible(text));
  return {
    name,
    numbers: numbered ? read : indices,
    labels:
      name === "position" || name === "key" ? given.map(token) : own ? own.map((label) => oneLine([label])) : given,
    note: name === "position" || name === "key" || own ? tokensNote(result) : undefined,
  };
}

function gapOf(result: Result, example: number): number {
  const gap = (valuesOf(result, "source_score")[example] ?? NaN) - (valuesOf(result, "baseline")[example] ?? NaN);
  return result.facts.direction === "noise" ? -gap : gap;
}

function read(result: Result, quantity: Quantity, asked: number | null) {
  const [mean, low, high] = (quantity.summary ?? []).map((name) => result.tensors[name]);
  const whole = result.tensors[quantity.each];
  const averages = Boolean(mean) || !whole?.axes.some((axis) => axis === "key" || axis === "pos");
  const example = !whole ? null : averages ? asked : (asked ?? 0);
  if (mean && example === null) {
    const bounded = low?.data.some((end) => !Number.isNaN(end)) && high;
    return {
      tensor: mean,
      low: bounded ? (low?.data ?? null) : null,
      high: bounded ? high.data : null,
      example,
      averages,
    };
  }
  let tensor: Tensor = whole ?? { axes: [], shape: [], data: Float32Array.of(NaN) };
  for (const [axis, index] of Object.entries(quantity.at ?? {})) tensor = pick(tensor, axis, index);
  tensor = example === null ? meanOver(tensor, "example") : pick(tensor, "example", example);
  const gap = quantity.normalized ? gapOf(result, example ?? 0) : 1;
  const data = tensor.data.map((value) => (!gap || (quantity.range === "rank" && value < 1) ? NaN : value / gap));
  return { tensor: { ...tensor, data }, low: null, high: null, example, averages };
}

function judged(result: Result, quantity: Quantity, example: number | null, bounded: boolean) {
  const [limit, within] = (quantity.rounding ?? []).map((name) => result.tensors[name]);
  const effects = result.tensors[quantity.each];
  if (example === null)
    return {
      significant: (bounded && result.tensors[quantity.significant ?? ""]?.data) || null,
      rounded: within?.data ?? null,
      reach: (quantity.normalized && result.tensors.reach?.data) || null,
    };
  const [own, limits] = [effects, limit].map((tensor) => tensor && pick(tensor, "example", example).data);
  const rounded = own && limits ? own.map((effect, cell) => Number(Math.abs(effect) <= (limits[cell] ?? NaN))) : null;
  return { significant: null, rounded, reach: null };
}

/** Only some entries of a sheet's one axis. */
function narrowed(sheet: Sheet, axis: Axis, kept: number[]): Sheet {
  return {
    ...sheet,
    axes: [{ name: axis.name, numbers: kept, labels: kept.map((at) => axis.labels[at] ?? "") }],
    values: Float32Array.from(kept, (at) => sheet.values[at] ?? NaN),
    sinks: new Set(kept.flatMap((at, index) => (sheet.sinks.has(at) ? [index] : []))),
  };
}

function build(result: Result, quantity: Quantity, asked: number | null): Sheet {
  const { tensor, ...rest } = read(result, quantity, examplesIn(result) > 1 ? asked : null);
  const axes = tensor.axes.map((name, index) => axisOf(result, name, tensor.shape[index] ?? 0, rest.example));
  const { image, sinks, tokens } = factsOf(result, rest.example);
  const last = axes.at(-1);
  const sheet: Sheet = {
    ...rest,
    ...judged(result, quantity, rest.example, examplesIn(result) > 1),
    quantity,
    form: !last
      ? "number"
      : axes.length === 1 || (last.name === "strength" && tensor.shape[0] === 1)
        ? "curve"
        : "grid",
    axes,
    values: tensor.data,
    sinks: new Set(last?.name === "key" ? sinks : []),
    layout: null,
  };
  if (image && last?.name === "region")
    return { ...sheet, form: "image", layout: { ...image, boxes: result.facts.boxes, tiles: [] } };
  if (image && last?.name === "visual") {
    const axis = { name: "key", numbers: image.positions, labels: image.positions.map(String) };
    const marked = new Set(image.positions.flatMap((at, index) => (image.sinks.includes(at) ? [index] : [])));
    return { ...sheet, form: "image", axes: [axis], sinks: marked, layout: image };
  }
  if (!last || !quantity.over) return sheet;
  if (quantity.over === "image")
    return { ...narrowed(sheet, last, image?.positions ?? []), form: "image", layout: image };
  const visual = new Set(image?.positions);
  const text = range(0, tokens.length).filter((at) => !visual.has(at));
  return { ...narrowed(sheet, last, text), form: "tokens" };
}

const built = new WeakMap<Result, Map<string, Sheet>>();
const MOST_KEPT = 64;

export function sheetOf(result: Result, quantity: Quantity, example: number | null): Sheet {
  const kept = built.get(result) ?? new Map<string, Sheet>();
  const key = `${quantity.name} ${example}`;
  const sheet = kept.get(key) ?? build(result, quantity, example);
  if (kept.size >= MOST_KEPT) kept.delete([...kept.keys()][0] ?? "");
  built.set(result, kept.set(key, sheet));
  return sheet;
}
