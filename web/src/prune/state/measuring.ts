/** Asking the server for a measurement. Those who ask the same question share one job, which stops when all have left. */

import type { Evidence, PruneResult } from "../../api/messages.generated";
import { isPassing, messageOf, Refusal } from "../../api/source";
import { newId } from "../../shell/state/recordings";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { keyOf, resultOf } from "./select";
import type { Finding, Question } from "./types";

interface Job {
  answer: Promise<PruneResult>;
  waiting: number;
  stop(): void;
}

const jobs = new Map<string, Job>();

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

function start(key: string, question: Question): Job {
  const [live, id, fingerprint] = [serverWithModel(), newId(), getState().status?.model?.fingerprint];
  const text = JSON.stringify([fingerprint, question.corpus]);
  const report = (finding: Finding | null) => {
    if (jobs.get(key) !== job) return;
    if (finding?.state !== "running") jobs.delete(key);
    file(key, finding);
  };
  const run = async () => {
    try {
      const { result } = await live.prune({ type: "prune", id, ...question }, ({ done, total, detail, final }) => {
        if (!final) report({ state: "running", done, total, detail });
      });
      if (!result) throw cancelled();
      if (evidenceOf(result)?.fingerprint !== fingerprint)
        throw new Refusal("The model changed while it was being measured.");
      report({ state: "done", result, text });
      return result;
    } catch (error) {
      await Promise.resolve();
      report(isPassing(error) ? null : { state: "failed", problem: messageOf(error) });
      throw error;
    }
  };
  const stop = () => {
    if (jobs.get(key) !== job) return;
    report(null);
    live.cancel(id).catch(() => undefined);
  };
  const job: Job = { answer: run(), waiting: 0, stop };
  jobs.set(key, job);
  report({ state: "running", done: 0, total: null, detail: "" });
  return job;
}

/** Its progress and its result also appear in `findings`. An abort rejects it with the code "Cancelled". */
export async function ask(question: Question, signal?: AbortSignal): Promise<PruneResult> {
  if (signal?.aborted) throw cancelled();
  const key = keyOf(getState(), question);
  const known = resultOf(getState().findings[key]);
  if (known) return known;
  const job = jobs.get(key) ?? start(key, question);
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
