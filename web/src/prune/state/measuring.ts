/** Asking the server for a measurement. Those who ask the same question share one job, which stops when all have left. */

import { newId, underWay } from "../../api/jobs";
import type { Evidence, JobStatus, PruneResult } from "../../api/messages.generated";
import { type Answer, fetchQuery, type Query } from "../../api/queries";
import { hasCode, isPassing, Refusal } from "../../api/source";
import { storage } from "../../shell/state/saved";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { findingOf, keyOf, resultOf } from "./select";
import type { Finding, Question } from "./types";

const evidenceOf = ({ scores, quality, found }: PruneResult): Evidence | undefined =>
  (scores ?? quality ?? found)?.evidence;

export const forget = (unwanted: (finding: Finding, key: string) => boolean): void =>
  setState(({ findings }) => ({
    findings: Object.fromEntries(Object.entries(findings).filter(([key, finding]) => !unwanted(finding, key))),
  }));

/** Whether the corpus's file was rewritten between two measurements. */
function disagree(a: Finding, b: Finding): boolean {
  if (a.state !== "done" || b.state !== "done" || a.text !== b.text) return false;
  const [first, second] = [evidenceOf(a.result), evidenceOf(b.result)];
  return (
    first !== undefined && second !== undefined && !first.self_sampled && first.corpus_digest !== second.corpus_digest
  );
}

function file(key: string, finding: Finding | null): void {
  if (!finding) return forget((_, other) => other === key);
  if (Object.values(getState().findings).some((other) => disagree(finding, other)))
    forget(({ state }) => state === "done");
  setState(({ findings }) => ({ findings: { ...findings, [key]: finding } }));
}

/** By key, the ids of the jobs under way, so that a reload follows them. */
const started = storage("sessionStorage", "measurements");
const startedIds = (): Record<string, string | undefined> => ({ ...(started.read() as object) });

/** Its progress and its result appear in `findings`. */
export function measurement(state: State, question: Question): Query<PruneResult> {
  const [key, fingerprint] = [keyOf(state, question), state.status?.model?.fingerprint];
  const note = (id?: string) => started.write({ ...startedIds(), [key]: id });
  async function fetch({ signal }: { signal: AbortSignal }): Promise<PruneResult> {
    const [{ jobs }, earlier] = [serverWithModel(), startedIds()[key]];
    const request = { type: "prune" as const, id: earlier ?? newId(), ...question };
    let result: PruneResult | null = null;
    const hear = (status: JobStatus) => {
      const { done, total, detail } = status;
      if (!underWay(status) || signal.aborted) return;
      result = (status.result as PruneResult | null) ?? result;
      if (result?.distillation) setState({ curve: { key, points: result.distillation.curve } });
      file(key, { state: "running", done, total, detail, ...(result && { result }) });
    };
    signal.addEventListener("abort", () => {
      if (getState().connection === "open") note(); // or else it goes on, and is followed again
      file(key, null);
      void jobs.cancel(request.id);
    });
    note(request.id);
    file(key, { state: "running", done: 0, total: null, detail: "" });
    const last = await (earlier ? jobs.rejoin(request, hear) : jobs.start(request, hear)).catch((error: unknown) => {
      if (signal.aborted) throw error;
      if (hasCode(error, "Interrupted")) return jobs.start(request, hear); // a restart cut it short
      if (isPassing(error)) file(key, null);
      throw error;
    });
    result = last.result as PruneResult | null;
    if (!result || last.state === "cancelled") throw new Refusal("The measurement was cancelled.", "Cancelled");
    if ((evidenceOf(result) ?? result.pairs)?.fingerprint !== fingerprint)
      throw new Refusal("The model changed while it was being measured.");
    return result;
  }
  const text = JSON.stringify([fingerprint, question.corpus]);
  const show = ({ value: result, problem }: Answer<PruneResult>) => {
    note();
    file(key, problem === null ? { state: "done", result, text } : { state: "failed", problem });
  };
  return { key: ["measurement", key], fetch, show, background: true };
}

/** An abort rejects it with the code "Cancelled". */
export async function ask(question: Question, signal?: AbortSignal): Promise<PruneResult> {
  const known = signal?.aborted ? null : resultOf(findingOf(getState(), question));
  return known ?? fetchQuery(measurement(getState(), question), signal);
}

export function present<T>(part: T | null): T {
  if (part === null) throw new Refusal("The server's answer lacks the measurement. Is it the page's own version?");
  return part;
}
