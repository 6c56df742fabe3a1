/** What should be measured now. It follows from the state, so a job stops as soon as nothing on show needs it. */

import type { PruneResult } from "../../api/messages.generated";
import { refresh } from "../../api/queries";
import { Refusal } from "../../api/source";
import { getState, setState, type State, until } from "../../shell/state/store";
import { act, withPrune } from "./acting";
import { stopExport } from "./exporting";
import { forget } from "./measuring";
import { pairsQuestion } from "./pairs";
import {
  benchOf,
  distilledBy,
  distillQuestion,
  findingOf,
  isDistilling,
  isExporting,
  keyOf,
  planQuestion,
  planWithout,
  scoresQuestion,
  searchQuestion,
} from "./select";
import type { Bench, Finding, Input, Question } from "./types";

const MOST_REQUESTED = 50;

const isAwaited = (finding: Finding | undefined): boolean => (finding?.state ?? "running") === "running";

/** By key, the most urgent first. */
export function neededMeasurements(state: State): Map<string, Question> {
  const bench = benchOf(state);
  if (!bench) return new Map();
  const { plan, held, proposal } = bench;
  const { score, requested, damageStopped, search } = state.prune;
  const plans = [plan, held && planWithout(bench, [held.layer]), proposal && planWithout(bench, proposal.layers)];
  const quick = [
    scoresQuestion(bench, score === "damage" ? "block_influence" : score),
    ...plans.flatMap((each) => (each?.drop.length ? [planQuestion(bench, "measure", each)] : [])),
  ];
  const damage = scoresQuestion(bench, "damage");
  const searching = search ? [searchQuestion(bench, search.count)] : [];
  const distilling = distilledBy(bench) && distillQuestion(bench);
  // Their key takes reading every pair, which is spared until some were asked for.
  const scoring = requested.some((key) => key.includes('"pairs"')) ? [pairsQuestion(state, bench)] : [];
  const trials = isDistilling(state, bench) ? [] : [planQuestion(bench, "evaluate"), ...scoring];
  const slow = [
    ...(distilling ? [distilling] : []),
    ...[damage, ...trials].filter((question) => requested.includes(keyOf(state, question))),
    ...searching.filter((question) => keyOf(state, question) === search?.key),
  ];
  // Damage on show follows the plan. It is slow, so it gives way to the plan's own figures and to what was asked for.
  const first = plan.drop.length ? [planQuestion(bench, "measure"), ...slow] : slow;
  const free = !isExporting(state) && !first.some((question) => isAwaited(findingOf(state, question)));
  const follows = score === "damage" && free && damageStopped !== keyOf(state, damage);
  const needed = [...quick, ...slow, ...(follows ? [damage] : [])];
  return new Map(needed.map((question) => [keyOf(state, question), question]));
}

/** Forget what failed, so that it is asked for again. */
export function retry(): void {
  setState({ benchProblem: null });
  refresh("GET /prune");
  forget(({ state }) => state === "failed");
}

export function request(question: Question): void {
  const key = keyOf(getState(), question);
  setState((state) => {
    const others = state.prune.requested.filter((other) => other !== key);
    return withPrune(state, { requested: [...others.slice(-MOST_REQUESTED), key] });
  });
}

/** Waits for a needed measurement. Null if it stopped being needed first. */
export async function outcomeOf(question: Question): Promise<PruneResult | null> {
  const key = keyOf(getState(), question);
  if (getState().findings[key]?.state === "failed") retry();
  await until(
    (state) => !isAwaited(state.findings[key]) || state.connection !== "open" || !neededMeasurements(state).has(key),
  );
  const { findings, connection } = getState();
  const finding = findings[key];
  if (finding?.state === "failed") throw new Refusal(finding.problem);
  if (finding?.state === "done") return finding.result;
  if (connection !== "open") throw new Refusal("The server doesn't answer. This goes on when it is back.");
  return null;
}

/** Whether it is under way, or is about to be. */
const isWanted = (state: State, key: string): boolean =>
  neededMeasurements(state).has(key) && isAwaited(state.findings[key]);

function withdraw(questionOf: (bench: Bench) => Question): boolean {
  const state = getState();
  const bench = benchOf(state);
  const question = bench && questionOf(bench);
  const key = question ? keyOf(state, question) : "";
  if (!isWanted(state, key)) return false;
  const requested = state.prune.requested.filter((other) => other !== key);
  setState(withPrune(state, { requested, ...(question?.task === "damage" && { damageStopped: key }) }));
  return true;
}

/** Each returns whether there was anything to stop. */
export const STOPS = {
  search(): boolean {
    const state = getState();
    setState(withPrune(state, { search: null }));
    return isWanted(state, state.prune.search?.key ?? "");
  },
  evaluation: () => withdraw((bench) => planQuestion(bench, "evaluate")),
  pairs: () => withdraw((bench) => pairsQuestion(getState(), bench)),
  distillation(input: Input): boolean {
    const bench = benchOf(getState());
    return bench !== null && isDistilling(getState(), bench) && act({ type: "stop_distill" }, input) !== bench;
  },
  export: stopExport,
  // Last, since it would start as soon as the others had stopped.
  damage: () => withdraw((bench) => scoresQuestion(bench, "damage")),
};
export type SlowWork = keyof typeof STOPS;

export const stopSlowWork = (): boolean =>
  Object.values(STOPS)
    .map((stop) => stop("terminal"))
    .includes(true);
