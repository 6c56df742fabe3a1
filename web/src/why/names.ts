/** Parts by name, as the library spells them: "neuron 9.120@3", "token@2". */

import type { WhyNode, WhyPart, WhyQuestion, WhyReport } from "../api/messages.generated";
import { plural, printable, shorten, visible } from "../charts/text";

/** A feature or an error in a layer with several dictionaries begins with its site: "hook_mlp_out feature 6.12@3". */
export function partName({ kind, layer, index, position, site }: WhyPart): string {
  const address = [layer, index].filter((each) => each !== null && each !== undefined).join(".");
  const where = (site ?? "").replace(/^blocks\.\d+\./, "");
  return `${`${where} ${kind} ${address}`.trim()}@${position}`;
}

const NAME =
  /^(?:([a-z.]{0,9}hook_[a-z_]{1,20}) )?(token|head|neuron|expert|feature|error|answer)(?: (\d{1,7})(?:\.(\d{1,9}))?)?@(\d{1,7})$/;

/** Null if it is no part's name. */
export function partNamed(name: string): WhyPart | null {
  const [, site, kind, layer, index, position] = NAME.exec(name) ?? [];
  const whole = (text: string | undefined) => (text === undefined ? null : Number(text));
  if (!kind) return null;
  return {
    kind: kind as WhyPart["kind"],
    layer: whole(layer),
    index: whole(index),
    position: Number(position),
    site: site ?? null,
  };
}

/** Without its token: "neuron 9.120". */
export const unitOf = (part: WhyPart): string => partName(part).replace(/@\d+$/, "");

export const groupKey = (name: string): string => `group ${name}`;

export const isEditable = ({ kind }: WhyPart): boolean => ["head", "neuron", "expert", "feature"].includes(kind);

/** "3 neurons". One that is there at several tokens counts once, as in the report's sentences. */
export function counted(parts: WhyPart[]): string {
  const kinds = [...new Map(parts.map((part) => [unitOf(part), part.kind])).values()];
  const each = [...new Set(kinds)].sort().map((kind) => plural(kinds.filter((other) => other === kind).length, kind));
  return each.join(" and ");
}

/** A word without its leading space, unless that is all that tells it from `beside`. */
export function wordOf(token: string, beside: string | null = null): string {
  const bare = token.replace(/^ /, "");
  const plain = bare !== "" && bare.trim() === bare && (beside === token || bare !== beside?.replace(/^ /, ""));
  return plain ? visible(bare).replaceAll("·", " ") : visible(token);
}

export const quoted = (token: string, beside: string | null = null): string =>
  `“${shorten(wordOf(token, beside), 48)}”`;

/** As `UNNAMED_EMBEDDINGS` in views/why_schema.py. */
const UNNAMED = new Map([
  ["its own embedding", "What makes this embedding?"],
  ["the other embedding", "Why is it like the other run?"],
]);

/** The text that an embedding is compared with, if it is compared with a text. */
export const comparedText = ({ output, target }: WhyQuestion): string | null =>
  output === "embedding" && !UNNAMED.has(target) ? target : null;

export function titleOf({ question: { target, against, part, output }, tokens }: WhyReport): string {
  if (part) return `Why is ${unitOf(part)} active at ${quoted(tokens[part.position] ?? "")}?`;
  if (output === "embedding") return UNNAMED.get(target) ?? `Why is it like ${quoted(target)}?`;
  return `Why ${quoted(target, against)}${against === null ? "" : ` rather than ${quoted(against, target)}`}?`;
}

/** As the report's sentences print it: never rounded to 0% or 100%. */
export function chance(prob: number): string {
  if (prob < 1e-5 || prob > 0.999) return prob > 0.5 ? ">99.9%" : "<0.001%";
  return `${prob > 0.99 ? (100 * prob).toFixed(1) : Number((100 * prob).toPrecision(2))}%`;
}

/** One of a question's `prob`s. Of an embedding they are cosines, of which a negative one comes as 0. */
export function figureOf({ output, part }: WhyQuestion, prob: number): string {
  if (output !== "embedding" || part) return chance(prob);
  return prob > 0 ? prob.toFixed(2) : "≤ 0";
}

/** A node's caption, if that says something of the part itself, and not only where it was active here. */
export function gistOf({ reading }: Pick<WhyNode, "reading">): string {
  const telling = reading && reading.caption_from !== "usual" && reading.caption_from !== "prompt";
  return telling ? printable(reading.caption) : "";
}
