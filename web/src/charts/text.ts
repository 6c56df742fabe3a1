/** Numbers and tokens as the page prints them. */

import type { EditSpec, LayerInfo, Unit } from "../api/messages.generated";

// eslint-disable-next-line no-control-regex
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff\p{Surrogate}]/gu;

/** Spell out what a terminal would obey, or XML refuse. */
export const printable = (text: string): string =>
  text.replace(CONTROL, (char) => {
    const code = char.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });

/** A token on one line, with its whitespace showing. */
export const visible = (token: string | undefined): string =>
  printable(token ?? "")
    .replaceAll(" ", "·")
    .replaceAll("\u00a0", "⍽")
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥");

/** Tokens as running text, with an image's as one word. */
export const oneLine = (tokens: string[]): string =>
  printable(tokens.join(""))
    .replaceAll("\n", "↵")
    .replace(/(▦[\d:,/]+)+/g, "[image]");

/** Which of a prompt's images a token such as "▦1/2,3" belongs to. */
export const imageNumber = (token: string | undefined): number => Number(/^▦(\d+)\//.exec(token ?? "")?.[1] ?? 0);

export function shorten(text: string, most: number): string {
  const chars = [...text];
  return chars.length <= most ? text : `${chars.slice(0, most - 1).join("")}…`;
}

/** JSON has no NaN, so the server sends null for one. */
export function number(value: number | null | undefined, digits = 4): string {
  if (value === null || value === undefined || Number.isNaN(value)) return "NaN";
  if (value === -Infinity) return "no value";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(digits - 1);
  return String(Number(value.toPrecision(Math.max(digits, Math.ceil(Math.log10(size || 1))))));
}

export const signed = (value: number, digits = 4): string => (value > 0 ? "+" : "") + number(value, digits);

export const percent = (prob: number | null): string =>
  prob === null ? "NaN" : `${(prob * 100).toFixed(prob < 0.1 ? 2 : 1)}%`;

export const bytes = (count: number): string =>
  count >= 1e9
    ? `${(count / 1e9).toFixed(1)} GB`
    : count >= 1e6
      ? `${(count / 1e6).toFixed(1)} MB`
      : `${Math.ceil(count / 1e3)} kB`;

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** As commands spell it: "head 9.9", "neuron 5 1308". */
export function unitName({ kind, layer, index, key }: Unit): string {
  return {
    layer: `layer ${layer}`,
    head: `head ${layer}.${index}`,
    neuron: `neuron ${layer} ${index}`,
    expert: `expert ${layer} ${index}`,
    edge: `edge ${layer}.${index} ${key}`,
  }[kind];
}

export const sameUnit = (a: Unit, b: Unit): boolean => unitName(a) === unitName(b);

/** An argument that the command parser reads back as exactly `text`. */
export const quote = (text: string): string => JSON.stringify(text);

export function scopeOf({ positions }: EditSpec): string {
  const run =
    Array.isArray(positions) && positions.length > 2 && positions.every((at, step) => at - step === positions[0]);
  if (run) return ` at tokens ${positions[0]} to ${positions.at(-1)}`;
  if (Array.isArray(positions)) return ` at token ${positions.join(", ")}`;
  return positions && typeof positions === "object" ? ` from token ${positions.start} on` : "";
}

/** A mixture of experts has experts where another layer has neurons. */
export const mlpUnit = (layer: LayerInfo | undefined): "neuron" | "expert" => (layer?.n_experts ? "expert" : "neuron");

/** Ascending layers, with runs of neighbours shortened: "layers 2, 5–9". */
export function layerRanges(layers: readonly number[]): string {
  const [firsts, lasts] = [-1, 1].map((side) => layers.filter((layer) => !layers.includes(layer + side)));
  const runs = firsts?.map((first, run) => (first === lasts?.[run] ? first : `${first}–${lasts?.[run]}`));
  return `${layers.length === 1 ? "layer" : "layers"} ${runs?.join(", ")}`;
}
