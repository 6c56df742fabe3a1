/** The commands that Why's controls dispatch. */

import type { AskWhy, WhyPart, WhyQuestion } from "../api/messages.generated";
import { quote } from "../charts/text";
import type { State } from "../shell/state/store";
import { partName } from "./names";

export const nodeLine = (part: WhyPart): string => `why node ${partName(part)}`;

/** Why the token at this position, which was predicted one earlier. */
export const whyTokenLine = (position: number): string => `why ${position}`;

/** Why the model's own choice after this position. */
export const whyNextLine = (position: number): string => `why --at ${position}`;

export const whyPredictionLine = (position: number, tokenId: number): string => `why #${tokenId} --at ${position}`;

export const whyRangeLine = (from: number, to: number): string =>
  from === to ? whyTokenLine(from) : `why ${Math.min(from, to)}-${Math.max(from, to)}`;

/** For a part's name, or a group's key. */
export const selectLine = (key: string): string => `why node ${spelled(key)}`;

export const spelled = (key: string): string => (key.startsWith("group ") ? `group ${quote(key.slice(6))}` : key);

/** The same question with another rival: a token's id, a word, or none. */
export function rivalLine({ target_ids, position }: WhyQuestion, rival: number | string | null): string {
  const against = rival === null ? "" : ` --against ${typeof rival === "number" ? `#${rival}` : typedWord(rival)}`;
  return `why #${target_ids.join(",")} --at ${position}${against}`;
}

/** A word from a form. Bare, the command gives it the space that it needs; anything else is taken as it stands. */
export const typedWord = (text: string): string => (/^\p{L}+$/u.test(text) ? text : quote(text));

/** An embedding's question, for the run on show. */
export function likenessLine({ runs }: Pick<State, "runs">, { target, like }: AskWhy): string {
  const other = runs.find(({ shown, origin }) => like === shown || like === origin);
  return other ? `why --like ${other.number}` : typeof target === "string" ? `why ${quote(target)}` : "why";
}
