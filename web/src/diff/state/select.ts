/** Reading Diff's state, and wording the questions that the server is asked. */

import type { HeldEntry, ScanContext, ScanSummary, Trigger } from "../../api/messages.generated";
import { oneLine } from "../../charts/text";
import type { State } from "../../shell/state/store";
import type { Comparison, Done, Example, Model, Progress, Question, Repair, Slot } from "./types";

export const FIELDS = ["diff", "diffAnswers", "scanContexts", "status", "connection"] as const;
export type Inputs = Pick<State, (typeof FIELDS)[number]>;

export const comparisonOf = ({ diff }: Pick<State, "diff">): Comparison | undefined => diff.comparisons.at(-1);

export const repairOf = ({ diff }: Pick<State, "diff">): Repair | undefined =>
  diff.repairs.find(({ number }) => number === diff.repair);

export const modelOf = ({ handle, model, derived }: HeldEntry): Model => ({ handle, name: model.id, derived });

/** Only its very handle will do: a namesake is another model. */
export const heldOf = ({ status }: Pick<State, "status">, model: Pick<Model, "handle">): HeldEntry | undefined =>
  status?.held.find(({ handle }) => handle === model.handle);

export const missingOf = (state: Pick<State, "status">, ...models: (Model | null)[]): Model[] =>
  models.flatMap((model) => (model && !heldOf(state, model) ? [model] : []));

/** The repaired model, while it is held. */
export const trialOf = ({ status }: Pick<State, "status">, repair: Repair | undefined): HeldEntry | undefined =>
  repair && status?.held.find(({ derived }) => derived?.repair === repair.job.id);

/** An answer is filed under all that it depends on, so that it can't be taken for another's. */
export const keyOf = (question: Question): string => JSON.stringify(question);

export const doneOf = (progress: Progress | undefined): Done | null => (progress?.state === "done" ? progress : null);

/** Null while there is nothing to ask. */
export function questionOf(state: Inputs, slot: Slot): Question | null {
  const comparison = comparisonOf(state);
  if (!comparison) return null;
  const { base, tuned, text, undo } = comparison;
  const pair = { model: tuned.handle, base: base.handle };
  const corpus = { source: text.source, window: text.window, windows: text.windows };
  if (slot === "scan" || slot === "activations") return { task: slot, ...pair, corpus, text: text.typed };
  if (slot === "weights") return { task: slot, ...pair };
  if (slot === "locate") return undo.length ? { task: slot, ...pair, prompts: undo.map(({ prompt }) => prompt) } : null;
  if (slot === "at") {
    const example = exampleOf(state);
    return example && { task: slot, ...pair, prompts: [example.prompt] };
  }
  // Each model continues the tokens that were compared, whatever its own tokenizer or template would make of the text.
  const [ids, model] = [answerOf(state, "at")?.found.compared?.ids, sideOf(state, slot)];
  return ids && model ? { task: "reply", model: model.handle, prompts: [ids] } : null;
}

export function progressOf(state: Inputs, slot: Slot): Progress | undefined {
  const question = questionOf(state, slot);
  return question ? state.diffAnswers[keyOf(question)] : undefined;
}

export const answerOf = (state: Inputs, slot: Slot): Done | null => doneOf(progressOf(state, slot));

/** The repaired side is there while the repair on show is held, and is of this comparison's tuned model. */
export function sideOf(state: Inputs, side: "base" | "tuned" | "repaired"): Model | undefined {
  const [comparison, repair] = [comparisonOf(state), repairOf(state)];
  if (side !== "repaired") return comparison?.[side];
  const trial = repair?.tuned.handle === comparison?.tuned.handle ? trialOf(state, repair) : undefined;
  return trial && modelOf(trial);
}

export const scanOf = (state: Inputs): ScanSummary | null => answerOf(state, "scan")?.found.scan ?? null;

export function triggerOf(state: Inputs): Trigger | undefined {
  const triggers = scanOf(state)?.triggers ?? [];
  return triggers.find(({ id }) => id === comparisonOf(state)?.trigger) ?? triggers[0];
}

export const contextsKey = (state: Inputs): string => `${answerOf(state, "scan")?.id} ${triggerOf(state)?.id}`;

/** Of the trigger on show, the worst first. */
export const contextsOf = (state: Inputs): ScanContext[] | null =>
  state.scanContexts?.of === contextsKey(state) ? state.scanContexts.value : null;

const SHOWN_TOKENS = 24;

export const exampleAt = ({ window, ids, tokens }: Omit<ScanContext, "kl">): Example => ({
  prompt: ids,
  text: (tokens.length > SHOWN_TOKENS ? "…" : "") + oneLine(tokens.slice(-SHOWN_TOKENS)),
  window,
});

export function exampleOf(state: Inputs): Example | null {
  const worst = contextsOf(state)?.[0];
  return comparisonOf(state)?.example ?? (worst ? exampleAt(worst) : null);
}

export const sameExample = (a: Example, b: Example): boolean => JSON.stringify(a.prompt) === JSON.stringify(b.prompt);

/** The page of the scan: the one that was turned to, or else that of the example. */
export function pageOf(state: Inputs): number {
  const window = exampleOf(state)?.window ?? triggerOf(state)?.contexts[0]?.window ?? 0;
  return comparisonOf(state)?.page ?? Math.floor(window / (scanOf(state)?.windows_a_page ?? 1));
}

export const pageKey = (state: Inputs): string => `${answerOf(state, "scan")?.id} ${pageOf(state)}`;

export const repairsUnderWay = ({ diff }: Pick<State, "diff">): Repair[] => diff.repairs.filter(({ ended }) => !ended);
