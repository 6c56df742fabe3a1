/** Naming runs, and removing them in a way that can be undone. */

import type { Step } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { recordingIds, requireIdle } from "../../shell/state/recordings";
import { getState, setState, type State } from "../../shell/state/store";
import { showRun } from "./recordings";
import type { Run } from "./types";

const MOST_REMOVED = 50;

export function runNumbered(text: string): Run {
  const { runs } = getState();
  const found = runs.find((run) => String(run.number) === text.replace(/^#/, ""));
  if (!found) throw new Refusal(`There is no run ${text}. \`runs\` lists them; a prompt goes in quotes.`);
  return found;
}

/** If it is on show, the latest other run takes its place. Its branches stay. */
export async function removeRun(run: Run): Promise<void> {
  const other = getState().runs.findLast(({ number }) => number !== run.number);
  if (!other) throw new Refusal("That is the only run, and the page always shows one.");
  requireIdle();
  if (getState().run === run.number) await showRun(other, "end");
  setState(({ runs, removedRuns, compare }) => ({
    runs: runs.filter(({ number }) => number !== run.number),
    removedRuns: [...removedRuns, ...runs.filter(({ number }) => number === run.number)].slice(-MOST_REMOVED),
    compare: compare === run.number ? null : compare,
  }));
}

/** Put back the run that was removed last. */
export function restoreRun(): Run {
  const run = getState().removedRuns.at(-1);
  if (!run) throw new Refusal("No run has been removed.");
  setState(({ runs, removedRuns }) => ({
    runs: [...runs, run].sort((a, b) => a.number - b.number),
    removedRuns: removedRuns.slice(0, -1),
  }));
  return run;
}

/** The tab's steps, without those that only a removed run needs. */
export function stepsInUse(state: State): Step[] {
  const parentOf = ({ job }: Step) => ("recording" in job ? job.recording : null);
  const removed = new Set<unknown>(state.removedRuns.map(({ origin }) => origin));
  const needed = new Set<unknown>(recordingIds(state));
  for (const step of state.steps.toReversed()) if (needed.has(step.job.id)) needed.add(parentOf(step));
  for (const step of state.steps) {
    const staysListed = state.runs.some(({ origin }) => origin === step.job.id);
    if (removed.has(parentOf(step)) && !staysListed) removed.add(step.job.id);
  }
  return state.steps.filter(({ job }) => needed.has(job.id) || !removed.has(job.id));
}
