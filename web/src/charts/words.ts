/** A lens's words as strengths and as text. */

import type { LensInfo, Word } from "../api/messages.generated";
import { plural } from "./text";

/** The server lists this many of the likeliest, and as many of the strongest after damping. */
const LISTED = 6;

export const strengthOf = (word: Word, damping: boolean): number => word.prob * (damping ? word.weight : 1);

/** One layer's words at one token, strongest first. Past the sixth the lists have gaps, so they stop there. */
export const strongestOf = (words: Word[], damping: boolean): Word[] =>
  words.toSorted((a, b) => strengthOf(b, damping) - strengthOf(a, damping) || a.id - b.id).slice(0, LISTED);

/** A probability, however small. It is always a percentage, so that a column of them can be read down. */
export function chance(prob: number | null): string {
  if (prob === null || Number.isNaN(prob)) return "NaN";
  const share = prob * 100;
  if (share >= 1e-3) return `${share.toPrecision(share >= 1e-2 ? 3 : 2)}%`;
  return share === 0 ? "0%" : `${share.toExponential(1)}%`;
}

export function fittedOn({ id, n_prompts }: LensInfo): string {
  if (id === "logit") return "not fitted";
  return n_prompts === null ? "fitted on an unknown number of prompts" : `fitted on ${plural(n_prompts, "prompt")}`;
}

export const depthOf = ({ depths }: LensInfo, rail: number): string => `${Math.round((depths[rail] ?? NaN) * 100)}%`;
