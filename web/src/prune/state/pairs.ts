/** The question of what the plan costs on the pairs that Probe holds. */

import type { PairSpec } from "../../api/messages.generated";
import { tidied } from "../../probe/state/request";
import { pairsOf } from "../../probe/state/select";
import type { State } from "../../shell/state/store";
import { planQuestion } from "./select";
import type { Bench, Question } from "./types";

/** The same list always gives the same copy, so that its digest is made only once. */
const copies = new WeakMap<PairSpec[], PairSpec[]>();

export function pairsQuestion(state: Pick<State, "probe" | "status" | "prune">, bench: Bench): Question {
  const typed = pairsOf(state);
  const pairs = copies.get(typed) ?? typed.map(tidied);
  copies.set(typed, pairs);
  return { ...planQuestion(bench, "pairs"), pairs, metric: state.prune.metric };
}
