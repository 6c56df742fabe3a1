/** A sheet's cells: their addresses, names, readings, order and colours. */

import type { Display } from "../../explore/state/types";
import type { Scale } from "../../charts/scale";
import { largest } from "../../charts/statistics";
import { number, signed } from "../../charts/text";
import { pick, product, type Result } from "./result";
import type { Axis, Sheet } from "./sheet";

/** A cell by the numbers of its entries, by axis. It means the same place in every quantity that has those axes. */
export type Address = Record<string, number>;

export function indicesOf({ axes }: Sheet, cell: number): number[] {
  const sizes = axes.map((axis) => axis.numbers.length);
  return sizes.map((size, place) => Math.floor(cell / product(sizes.slice(place + 1))) % size);
}

export function addressOf(sheet: Sheet, cell: number): Address {
  const indices = indicesOf(sheet, cell);
  return Object.fromEntries(sheet.axes.map((axis, place) => [axis.name, axis.numbers[indices[place] ?? 0] ?? NaN]));
}

export function cellAt({ axes }: Sheet, address: Address | null): number | null {
  if (!address || Object.keys(address).length !== axes.length) return null;
  const cell = axes.reduce((before, { name, numbers }) => {
    const index = numbers.indexOf(address[name] ?? NaN);
    return index < 0 ? NaN : before * numbers.length + index;
  }, 0);
  return Number.isNaN(cell) ? null : cell;
}

/** As commands take it: "9.9" for a head, "5 1308" for a neuron. */
export function spelled(sheet: Sheet, cell: number): string {
  const text = Object.values(addressOf(sheet, cell)).join(" ");
  return sheet.axes[0]?.name === "layer" && sheet.axes[1]?.name === "head" ? text.replace(" ", ".") : text;
}

export function labelsOf(sheet: Sheet, cell: number): Record<string, string> {
  const indices = indicesOf(sheet, cell);
  return Object.fromEntries(sheet.axes.map((axis, place) => [axis.name, axis.labels[indices[place] ?? 0] ?? ""]));
}

export const nounOf = (axis: string): string => (["pos", "position", "key"].includes(axis) ? "token" : axis);

export const axisTitle = (axis: Axis | undefined): string =>
  [nounOf(axis?.name ?? ""), axis?.note].filter(Boolean).join(", ");

export function cellName(sheet: Sheet, cell: number): string {
  const { layer, ...others } = labelsOf(sheet, cell);
  const parts = Object.entries(others).map(([axis, label]) => {
    const inLayer = layer !== undefined && { head: `${layer}.`, neuron: `${layer} `, expert: `${layer} ` }[axis];
    return `${nounOf(axis)} ${inLayer || ""}${label}`;
  });
  const alone = layer !== undefined && !["head", "neuron", "expert"].some((unit) => unit in others);
  return [...(alone ? [`layer ${layer}`] : []), ...parts].join(", ") || "all together";
}

export function valueText({ values, quantity }: Sheet, cell: number, digits = 4): string {
  const value = values[cell] ?? NaN;
  return Number.isNaN(value) ? "no value" : (quantity.range === "signed" ? signed : number)(value, digits);
}

/** For lists, where a cell has one line. */
export const markedValueText = (sheet: Sheet, cell: number, digits = 4): string =>
  (isRounding(sheet, cell) ? "~" : "") + valueText(sheet, cell, digits);

export const spanText = (low = NaN, high = NaN, digits = 3): string =>
  high === Infinity ? "[−∞, ∞]" : Number.isNaN(low + high) ? "" : `[${number(low, digits)}, ${number(high, digits)}]`;

export const intervalText = ({ low, high }: Sheet, cell: number, digits = 3): string =>
  spanText(low?.[cell], high?.[cell], digits);

export const isSignificant = ({ significant }: Sheet, cell: number): boolean => significant?.[cell] === 1;

export const isRounding = ({ rounded }: Sheet, cell: number): boolean => rounded?.[cell] === 1;

/** What to make of a cell's value, in sentences. */
export function verdicts(sheet: Sheet, cell: number): string[] {
  const reach = sheet.reach?.[cell] ?? NaN;
  const reached = Number.isNaN(reach)
    ? []
    : [`This layer's reach, with every matched token patched, is ${signed(reach, 3)}.`];
  if (isRounding(sheet, cell))
    return ["Within the model's rounding. To measure it, serve with --dtype float32.", ...reached];
  if (!sheet.significant || !sheet.values[cell]) return reached;
  const allowing = sheet.values.length > 1 ? ", allowing for the number of cells" : "";
  return [`${isSignificant(sheet, cell) ? "Differs from zero" : "May be chance"}${allowing}.`, ...reached];
}

export const isSink = ({ sinks, axes }: Sheet, cell: number): boolean =>
  sinks.has(cell % (axes.at(-1)?.numbers.length ?? 1));

/** The exact numbers of a cell, a line each. */
export function reading(sheet: Sheet, cell: number): string[] {
  const interval = intervalText(sheet, cell, 4);
  return [
    cellName(sheet, cell),
    `${sheet.quantity.title} ${valueText(sheet, cell, 5)}`,
    ...(interval ? [`95% interval ${interval}`] : []),
    ...verdicts(sheet, cell),
    ...(isSink(sheet, cell) ? ["an attention sink"] : []),
  ];
}

const MOST_RANKED = 12;
const rankings = new WeakMap<Sheet, number[]>();

/** The cells largest in size, without sinks. A raw score is ranked by how far it is from the median. */
export function topCells(sheet: Sheet): number[] {
  const known = rankings.get(sheet);
  if (known) return known;
  const sorted = sheet.quantity.range === "spread" ? sheet.values.filter(Number.isFinite).sort() : [];
  const centre = sorted[sorted.length >> 1] ?? 0;
  const found = largest(
    sheet.values.map((value, cell) => (isSink(sheet, cell) ? NaN : value - centre)),
    MOST_RANKED,
  );
  rankings.set(sheet, found);
  return found;
}

/** In a sweep the outliers are the finding, so the range holds every cell but the sinks. */
export function scaleOf(sheet: Sheet, { palette, contrast }: Display): Scale {
  let [least, most] = [Infinity, -Infinity];
  sheet.values.forEach((value, cell) => {
    if (Number.isFinite(value) && !isSink(sheet, cell)) [least, most] = [Math.min(least, value), Math.max(most, value)];
  });
  if (least > most) [least, most] = [0, 0];
  const { title, units, range } = sheet.quantity;
  const shared = { quantity: title, units, palette, contrast, threshold: 0 };
  const size = Math.max(-least, most) || 1;
  if (range === "signed" || (range === "positive" && least < 0))
    return { ...shared, mapping: "signed", low: -size, high: size };
  if (range === "rank") return { ...shared, mapping: "log", low: Math.max(10, most), high: 1 };
  const [low, high] =
    range === "spread" && least < most ? [least, most] : [Math.min(0, least), range === "share" ? 1 : size];
  return { ...shared, mapping: "linear", low, high };
}

/** A lens's likeliest words at a cell. */
export function wordsAt(result: Result, sheet: Sheet, cell: number): { word: string; score: number }[] {
  const [ids, scores] = ["top_ids", `top_${result.facts.quantity}`].map((name) => {
    const tensor = result.tensors[name];
    const k = tensor?.shape.at(-1) ?? 0;
    const own = tensor?.axes.includes("example") ? pick(tensor, "example", sheet.example ?? 0) : tensor;
    return [...(own?.data.subarray(cell * k, (cell + 1) * k) ?? [])];
  });
  return (ids ?? []).flatMap((id, index) =>
    id < 0 ? [] : [{ word: result.facts.vocabulary[id] ?? `#${id}`, score: scores?.[index] ?? NaN }],
  );
}
