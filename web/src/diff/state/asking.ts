/** Diff's jobs as queries. What is on show is asked for, a reload follows the same job, and what nothing needs is stopped. */

import { type Listener, newId, underWay } from "../../api/jobs";
import type { JobStatus } from "../../api/messages.generated";
import type { Query } from "../../api/queries";
import { hasCode, Refusal } from "../../api/source";
import { decode } from "../../probe/results/result";
import { server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { withComparison, withRepair } from "./reducers";
import { keyOf } from "./select";
import type { Comparison, Progress, Question, Repair, Slot } from "./types";

const NOT_KEPT = "The server's store no longer has this.";
const WAITING: Progress = { state: "running", done: 0, total: null, detail: "", result: null };

export const file = (key: string, progress: Progress | undefined): void =>
  setState(({ diffAnswers }) => ({ diffAnswers: { ...diffAnswers, [key]: progress } }));

export const forget = (unwanted: (progress: Progress | undefined, key: string) => boolean): void =>
  setState(({ diffAnswers }) => ({
    diffAnswers: Object.fromEntries(Object.entries(diffAnswers).filter(([key, each]) => !unwanted(each, key))),
  }));

/** A result is taken only for the models that it names. */
export function endingOf({ id, state, result }: JobStatus, asked: Pick<Question, "model" | "base">): Progress {
  if (state !== "complete" || !result || !("task" in result)) return { state: "stopped" };
  if (result.tuned.handle !== asked.model || (result.base?.handle ?? null) !== (asked.base ?? null))
    throw new Refusal("The server's result is of other models. Try again.");
  return { state: "done", id, found: result, result: result.data && decode(result.data) };
}

function jobQuery(
  key: string,
  asked: Question,
  perform: (hear: Listener, signal: AbortSignal) => Promise<JobStatus>,
  ended?: () => void,
): Query<Progress> {
  return {
    key: ["diff", key],
    background: true,
    async fetch({ signal }) {
      const hear = (status: JobStatus) => {
        const [{ done, total, detail, result }, before] = [status, getState().diffAnswers[key]];
        const curve =
          result && "tensors" in result ? decode(result) : before?.state === "running" ? before.result : null;
        if (underWay(status) && !signal.aborted) file(key, { state: "running", done, total, detail, result: curve });
      };
      signal.addEventListener("abort", () => file(key, undefined));
      file(key, WAITING);
      return endingOf(await perform(hear, signal), asked);
    },
    show({ value, problem }) {
      file(key, value ?? { state: "failed", problem });
      ended?.();
    },
  };
}

/** With null, the slot's next question starts a job of its own. */
export function noteJob(pair: Comparison, slot: string, job: Comparison["jobs"][string] | null): void {
  setState((state) =>
    withComparison(state, pair, ({ jobs }) => ({
      jobs: Object.fromEntries([
        ...Object.entries(jobs).filter(([name]) => name !== slot),
        ...(job ? [[slot, job]] : []),
      ]),
    })),
  );
}

/** The answers that no comparison would show again go, or they would pile up. */
function dropReplaced({ diff }: State): void {
  const kept = new Set(diff.comparisons.flatMap(({ jobs }) => Object.values(jobs).map(({ key }) => key)));
  forget((progress, key) => key.startsWith("{") && progress?.state !== "running" && !kept.has(key));
}

export function slotQuery(comparison: Comparison, slot: Slot, question: Question): Query<Progress> {
  const key = keyOf(question);
  return jobQuery(key, question, (hear, signal) => {
    const [{ jobs }, earlier] = [server(), comparison.jobs[slot]];
    const again = earlier?.key === key;
    const job = { type: "diff" as const, id: again ? earlier.id : newId(), ...question };
    signal.addEventListener("abort", () => {
      if (getState().connection !== "open") return; // it goes on, and is followed again
      void jobs.cancel(job.id);
      noteJob(comparison, slot, null);
    });
    noteJob(comparison, slot, { id: job.id, key });
    dropReplaced(getState());
    return again ? jobs.rejoin(job, hear) : jobs.start(job, hear);
  });
}

const followed = (id: string, hear: Listener): Promise<JobStatus> =>
  server()
    .jobs.follow(id, hear)
    .catch((error: unknown) => Promise.reject(hasCode(error, "NotFoundError") ? new Refusal(NOT_KEPT) : error));

/** Whoever starts a repair and whoever follows it share this query. Only a person's command starts one. */
export const repairQuery = ({ job, number }: Repair, start = false): Query<Progress> =>
  jobQuery(
    job.id,
    job,
    (hear) => (start ? server().jobs.start(job, hear) : followed(job.id, hear)),
    () => setState((state) => withRepair(state, number, { ended: true })),
  );

/** Likewise for an export, which is started with its `request`. */
export const exportQuery = ({ tuned }: Repair, id: string, request?: Question): Query<Progress> =>
  jobQuery(id, { task: "export", model: tuned.handle }, (hear) =>
    request ? server().jobs.start({ type: "diff", id, ...request }, hear) : followed(id, hear),
  );
