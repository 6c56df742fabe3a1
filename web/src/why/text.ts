/** A why's tokens as running text: which of them a long text shows, and where a message lies among them. */

import type { WhyReport } from "../api/messages.generated";
import { range } from "../charts/statistics";
import { imageNumber } from "../charts/text";
import { joined } from "../features/units";

/** One token, or a run of them that is folded away. */
export interface Stretch {
  start: number;
  stop: number;
  kind: "token" | "image" | "folded";
  share: number;
}

const SHORT_TEXT = 48;
const MOST_NOTABLE = 7;
const LEAST_NOTABLE = 0.02;
const CONTEXT = 2;
const LAST_TOKENS = 10;
const FEWEST_FOLDED = 4;

/** In a long text: the tokens with the largest shares, their neighbours, and the end. */
function kept(shares: number[], words: number[]): Set<number> {
  if (words.length <= SHORT_TEXT) return new Set(words);
  const size = (at: number) => Math.abs(shares[at] ?? 0);
  const notable = words.filter((at) => size(at) >= LEAST_NOTABLE).sort((a, b) => size(b) - size(a));
  const around = notable.slice(0, MOST_NOTABLE).flatMap((at) => range(at - CONTEXT, at + CONTEXT + 1));
  return new Set([...around, ...words.slice(-LAST_TOKENS)]);
}

/** Every token is in exactly one stretch, so the shares still add up. `image` are the positions of an image. */
export function stretchesOf(
  { token_shares: shares, tokens }: WhyReport,
  image: readonly number[],
  whole: boolean,
): Stretch[] {
  // Marks between one image's tiles belong to it, and the words between two images don't.
  const extents = new Map<number, [number, number]>();
  for (const at of image) extents.set(imageNumber(tokens[at]), [extents.get(imageNumber(tokens[at]))?.[0] ?? at, at]);
  const inImage = (at: number) => [...extents.values()].some(([first, last]) => at >= first && at <= last);
  const words = range(0, shares.length).filter((at) => !inImage(at));
  const shown = whole ? new Set(words) : kept(shares, words);
  const found: Stretch[] = [];
  shares.forEach((share, at) => {
    const [kind, before] = [inImage(at) ? "image" : shown.has(at) ? "token" : "folded", found.at(-1)] as const;
    if (kind !== "token" && before?.kind === kind) Object.assign(before, { stop: at + 1, share: before.share + share });
    else found.push({ start: at, stop: at + 1, kind, share });
  });
  return found.flatMap((each) =>
    each.kind === "folded" && each.stop - each.start < FEWEST_FOLDED
      ? range(each.start, each.stop).map((at) => ({ start: at, stop: at + 1, kind: "token", share: shares[at] ?? 0 }))
      : each,
  );
}

export interface LitPiece {
  text: string;
  position: number;
}

/**
 * Messages, in their order, cut into the tokens that the model read them as. They are sought backwards from token
 * `before`, at tokens' boundaries. One that isn't found, as when a template drops or rewrites it, is null.
 */
export function locate(tokens: string[], messages: string[], before: number): (LitPiece[] | null)[] {
  const texts = tokens.slice(0, before).map(joined);
  const whole = texts.join("");
  const starts = [0];
  for (const text of texts) starts.push((starts.at(-1) ?? 0) + text.length);
  const [edges, found] = [new Set(starts), [] as (LitPiece[] | null)[]];
  const bounded = (at: number, length: number) =>
    (edges.has(at) || (whole[at - 1] === " " && edges.has(at - 1))) &&
    (edges.has(at + length) || /\s/.test(whole[at + length] ?? ""));
  let limit = whole.length;
  for (const message of messages.map((each) => each.trim()).reverse()) {
    let at = message && limit >= message.length ? whole.lastIndexOf(message, limit - message.length) : -1;
    while (at >= 0 && !bounded(at, message.length)) at = at ? whole.lastIndexOf(message, at - 1) : -1;
    if (at >= 0) limit = at;
    const cut = (position: number) =>
      whole.slice(Math.max(at, starts[position] ?? 0), Math.min(at + message.length, starts[position + 1] ?? 0));
    const pieces = at < 0 ? null : texts.map((_, position) => ({ text: cut(position), position }));
    found.unshift(pieces && pieces.filter(({ text }) => text));
  }
  return found;
}
