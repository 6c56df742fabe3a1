/** How many of a result's examples were measured. A sweep that is running, or was stopped, has fewer than it lists. */

import { plural } from "../../charts/text";
import { examplesIn, type Result } from "./result";

/** Whether an example has any value yet. */
export const isMeasured = ({ description: { coverage } }: Result, example: number): boolean =>
  !coverage || (coverage.order?.indexOf(example) ?? example) < coverage.finished + Number(coverage.begun);

/** Such as "8 examples", "16 to 40 of 64 examples", or "1 of 8 examples, and part of another". */
export function coverageOf(result: Result): string {
  const all = examplesIn(result);
  const { finished, begun, fewest } = result.description.coverage ?? { finished: all, begun: false, fewest: null };
  if (fewest && fewest < finished) return `${fewest} to ${finished} of ${all} examples`;
  if (finished === all) return plural(all, "example");
  if (!begun) return `${finished} of ${plural(all, "example")}`;
  return finished ? `${finished} of ${all} examples, and part of another` : `part of 1 of ${plural(all, "example")}`;
}
