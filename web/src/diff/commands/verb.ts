/** What the verbs of `diff` share. */

import { Refusal } from "../../api/source";
import { oneLine } from "../../charts/text";
import type { Arguments } from "../../shell/commands/arguments";
import { setState } from "../../shell/state/store";
import { withComparison, withDiff } from "../state/reducers";
import type { Comparison, DiffWork, Example } from "../state/types";

export type Verb = (args: Arguments) => string | Promise<string>;

export const STOPPED = "Stopped.";

export const change = (comparison: Comparison, changes: (now: Comparison) => Partial<Comparison>): void =>
  setState((state) => withComparison(state, comparison, changes));

export const show = (changes: Partial<DiffWork>): void => setState((state) => withDiff(state, changes));

/** With --chat, the text is a user's message in the tuned model's template. */
export function typedExample(text: string, args: Arguments): Example {
  if (!text) throw new Refusal("The prompt is empty. Type something first.");
  const chat = args.flag("chat") !== undefined;
  const prompt = chat ? [{ role: "user", content: text }] : text;
  return { prompt, text: (chat ? "user: " : "") + oneLine([text]), window: null };
}
