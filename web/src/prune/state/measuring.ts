/** Asking the server for a measurement. Those who ask the same question share one job, which stops when all have left. */

import { newId, underWay } from "../../api/jobs";
import type { Evidence, JobStatus, PruneResult } from "../../api/messages.generated";
import { hasCode, isPassing, messageOf, Refusal } from "../../api/source";
import { storage } from "../../shell/state/saved";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { keyOf, resultOf } from "./select";
import type { Finding, Question } from "./types";

interface Measurement {
  answer: Promise<PruneResult>;
  waiting: number;
  stop(): void;
}

const measurements = new Map<string, Measurement>();

const cancelled = (): Refusal => new Refusal("The measurement was cancelled.", "Cancelled");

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
  return !first?.self_sampled && first?.corpus_digest !== second?.corpus_digest;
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

function start(key: string, question: Question): Measurement {
  const [live, earlier, fingerprint] = [serverWithModel(), startedIds()[key], getState().status?.model?.fingerprint];
  const request = { type: "prune" as const, id: earlier ?? newId(), ...question };
  const text = JSON.stringify([fingerprint, question.corpus]);
  const report = (finding: Finding | null) => {
    if (measurements.get(key) !== measurement) return;
    if (finding?.state !== "running") measurements.delete(key);
    file(key, finding);
  };
  const note = (id?: string) => started.write({ ...startedIds(), [key]: id });
  const hear = (status: JobStatus) => {
    const { done, total, detail } = status;
    if (underWay(status)) report({ state: "running", done, total, detail });
  };
  const run = async () => {
    try {
      const last = await (earlier ? live.jobs.rejoin(request, hear) : live.jobs.start(request, hear));
      const result = last.result as PruneResult | null;
      if (!result) throw cancelled();
      if (evidenceOf(result)?.fingerprint !== fingerprint)
        throw new Refusal("The model changed while it was being measured.");
      if (measurements.get(key) === measurement) note();
      report({ state: "done", result, text });
      return result;
    } catch (error) {
      await Promise.resolve();
      if (measurements.get(key) === measurement && !isPassing(error)) note();
      // What a restart has cut short is asked for again, if it is still wanted.
      const again = isPassing(error) || hasCode(error, "Interrupted");
      report(again ? null : { state: "failed", problem: messageOf(error) });
      throw error;
    }
  };
  const stop = () => {
    if (measurements.get(key) !== measurement) return;
    if (getState().connection === "open") note(); // or else it goes on, and is followed again
    report(null);
    void live.jobs.cancel(request.id);
  };
  note(request.id);
  const measurement: Measurement = { answer: run(), waiting: 0, stop };
  measurements.set(key, measurement);
  report({ state: "running", done: 0, total: null, detail: "" });
  return measurement;
}

/** Its progress and its result also appear in `findings`. An abort rejects it with the code "Cancelled". */
export async function ask(question: Question, signal?: AbortSignal): Promise<PruneResult> {
  if (signal?.aborted) throw cancelled();
  const key = keyOf(getState(), question);
  const known = resultOf(getState().findings[key]);
  if (known) return known;
  const job = measurements.get(key) ?? start(key, question);
  job.waiting++;
  return new Promise((resolve, reject) => {
    const leave = () => {
      reject(cancelled());
      if (--job.waiting === 0) job.stop();
    };
    signal?.addEventListener("abort", leave, { once: true });
    void job.answer.then(resolve, reject).finally(() => signal?.removeEventListener("abort", leave));
    if (signal?.aborted) leave();
  });
}

export function present<T>(part: T | null): T {
  if (part === null) throw new Refusal("The server's answer lacks the measurement. Is it the page's own version?");
  return part;
}
