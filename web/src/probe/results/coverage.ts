/** How many of a result's examples were measured. A sweep that is running, or was stopped, has fewer than it lists. */

import { plural } from "../../charts/text";
import { examplesIn, pick, type Result, valuesOf } from "./result";

export const finishedIn = (result: Result): number => result.facts.n_finished ?? examplesIn(result);

/** Whether an example has any value yet. They are measured in order. */
export function isMeasured(result: Result, example: number): boolean {
  const [finished, { effect }] = [finishedIn(result), result.tensors];
  if (example !== finished) return example < finished;
  return effect
    ? pick(effect, "example", example).data.some(Number.isFinite)
    : valuesOf(result, "count").some((count) => count > finished);
}

/** Such as "8 examples", or "1 of 8 examples, and part of another". */
export function coverageOf(result: Result): string {
  const [finished, all] = [finishedIn(result), examplesIn(result)];
  if (finished === all) return plural(all, "example");
  if (!isMeasured(result, finished)) return `${finished} of ${plural(all, "example")}`;
  return finished ? `${finished} of ${all} examples, and part of another` : `part of 1 of ${plural(all, "example")}`;
}
