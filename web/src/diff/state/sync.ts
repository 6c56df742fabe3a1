/** What Diff fetches, which follows from what is on show. */

import type { Queries } from "../../api/queries";
import { Refusal } from "../../api/source";
import { quantityChosen } from "../../probe/results/view";
import { CORPORA } from "../../prune/state/sync";
import { routeQuery } from "../../shell/state/fetching";
import { server } from "../../shell/state/sources";
import { getState, setState, type State, until } from "../../shell/state/store";
import { exportQuery, file, forget, noteJob, repairQuery, slotQuery } from "./asking";
import * as select from "./select";
import { type Done, PICTURED, type Progress, SIDES, type Slot } from "./types";

const SLOTS: Slot[] = ["scan", "at", ...SIDES, ...PICTURED];

export const slotsOnShow = ({ workspace, diff: { view } }: Pick<State, "workspace" | "diff">): Slot[] =>
  workspace !== "diff" || view === "repair" ? [] : view === "scan" ? ["scan", "at", ...SIDES] : [view];

/** A job starts only while it is on show, and goes on for as long as its question stands. */
function slotQueries(state: State): Queries {
  const [comparison, queries] = [select.comparisonOf(state), {} as Queries];
  if (!comparison) return queries;
  const able = !state.status?.loading && !select.missingOf(state, comparison.base, comparison.tuned).length;
  for (const slot of SLOTS) {
    const question = select.questionOf(state, slot);
    const key = question ? select.keyOf(question) : "";
    const progress = state.diffAnswers[key];
    const begins =
      slotsOnShow(state).includes(slot) && (able || (comparison.jobs[slot]?.key === key && !state.status?.loading));
    if (question && (progress ? progress.state === "running" : begins))
      queries[`diff/${key}`] = slotQuery(comparison, slot, question);
  }
  return queries;
}

function repairQueries(state: State): Queries {
  const shown = state.workspace === "diff" ? select.repairOf(state) : undefined;
  const wanted = (id: string, begins: boolean) => (state.diffAnswers[id]?.state ?? (begins && "running")) === "running";
  const queries: Queries = {};
  for (const repair of state.diff.repairs) {
    const { job, ended, lastExport } = repair;
    if (wanted(job.id, !ended || repair === shown)) queries[`diff/${job.id}`] = repairQuery(repair);
    if (lastExport && wanted(lastExport.id, repair === shown))
      queries[`diff/${lastExport.id}`] = exportQuery(repair, lastExport.id);
  }
  return queries;
}

function scanQueries(state: State): Queries {
  const [key, token] = [select.answerOf(state, "scan")?.id, select.triggerOf(state)?.id];
  if (!key) return {};
  const [page, contexts] = [select.pageKey(state), select.contextsKey(state)];
  return {
    "scan/page": routeQuery("GET /diff/{key}/windows", { key, page: select.pageOf(state) }, null, (answer) =>
      setState({ scanPage: { ...answer, of: page } }),
    ),
    "scan/contexts":
      token !== undefined &&
      routeQuery("GET /diff/{key}/contexts", { key, token }, null, (answer) =>
        setState({ scanContexts: { ...answer, of: contexts } }),
      ),
  };
}

/** Of a result that came only in outline, the picture on show. */
function pictureQuery(state: State): Queries {
  const slot = PICTURED.find((each) => each === state.diff.view);
  const [question, answer] = slot ? [select.questionOf(state, slot), select.answerOf(state, slot)] : [];
  if (!slot || !question || !answer?.result?.paged) return {};
  const [key, result] = [select.keyOf(question), answer.result];
  const body = { quantity: quantityChosen(result, select.comparisonOf(state)?.looks[slot]?.quantity)?.name };
  return {
    "scan/picture": routeQuery("POST /probe/{key}/page", { key: answer.id, body }, null, ({ value: page, problem }) =>
      file(key, page ? { ...answer, result: { ...result, page } } : { state: "failed", problem }),
    ),
  };
}

const PLACE = routeQuery("GET /diff", {}, null, ({ value }) =>
  setState({ exportFolder: value?.export_folder ?? null }),
);

export function diffQueries(state: State): Queries {
  if (state.connection !== "open") return {};
  const shown = state.workspace === "diff" && {
    "diff/corpora": { ...CORPORA, background: true },
    "diff/place": { ...PLACE, background: true },
    ...scanQueries(state),
    ...pictureQuery(state),
  };
  return { ...slotQueries(state), ...repairQueries(state), ...shown };
}

const isAwaited = (progress: Progress | undefined): boolean => (progress?.state ?? "running") === "running";

/** Null if it was stopped. */
export function settled(progress: Progress | undefined): Done | null {
  if (progress?.state === "failed") throw new Refusal(progress.problem);
  if (isAwaited(progress) && getState().connection !== "open")
    throw new Refusal("The server doesn't answer. This goes on when it is back.");
  return select.doneOf(progress);
}

/** Waits for what is on show in a slot. Null if it was stopped, or stopped being needed first. */
export async function outcomeOf(slot: Slot): Promise<Done | null> {
  const question = select.questionOf(getState(), slot);
  if (!question) return null;
  const key = select.keyOf(question);
  await until((state) => !state.status?.loading || state.connection !== "open");
  await until((state) => !isAwaited(state.diffAnswers[key]) || !diffQueries(state)[`diff/${key}`]);
  return settled(getState().diffAnswers[key]);
}

export const fellShort = (progress: Progress | undefined): boolean =>
  progress?.state === "failed" || progress?.state === "stopped";

/** Forget these slots' answers and jobs, so that they are worked out anew. By default those that failed or were stopped. */
export function askAgain(which: (progress: Progress | undefined, slot: string) => boolean = fellShort): void {
  const state = getState();
  const comparison = select.comparisonOf(state);
  const slots = Object.entries(comparison?.jobs ?? {}).filter(([slot, { key }]) => which(state.diffAnswers[key], slot));
  for (const [slot] of slots) if (comparison) noteJob(comparison, slot, null);
  forget((_, key) => slots.some(([, job]) => job.key === key));
}

/** Returns whether there was anything to stop. The server has the last word: what is nearly done ends all the same. */
export function stopDiff(only?: string): boolean {
  const state = getState();
  const own = Object.entries(select.comparisonOf(state)?.jobs ?? {}).map(([name, { id, key }]) => ({ name, id, key }));
  const others = state.diff.repairs.flatMap(({ job, lastExport }) => [
    { name: "repair", id: job.id, key: job.id },
    ...(lastExport ? [{ name: "export", id: lastExport.id, key: lastExport.id }] : []),
  ]);
  const running = [...own, ...others].filter(
    ({ name, key }) => state.diffAnswers[key]?.state === "running" && name === (only ?? name),
  );
  for (const { id } of running) void server().jobs.cancel(id);
  return running.length > 0;
}

export const STOPPABLE = [...SLOTS, "repair", "export"];
