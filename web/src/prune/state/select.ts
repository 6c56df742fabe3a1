/** Reading Prune's state, and wording the questions that the server is asked. */

import type { CorpusChoice, DistillSpec, LayerScores, PlanSpec, PruneResult, Step } from "../../api/messages.generated";
import type { State } from "../../shell/state/store";
import { ascending, layersText, wholeBlocks } from "./reducer";
import type { Bench, Corpus, Finding, Plan, Question, ScoreKind } from "./types";

type Model = Pick<State, "status">;

const USUAL_TOKENS = 100_000;

/** The bench of the loaded model, once the server has said that it can be pruned. */
export function benchOf({ status, prune, prunable }: Pick<State, "status" | "prune" | "prunable">): Bench | null {
  const fingerprint = status?.model?.fingerprint;
  if (!fingerprint || prunable?.fingerprint !== fingerprint || prunable.problem) return null;
  return prune.benches[fingerprint] ?? null;
}

export const keptLayers = ({ subject, plan }: Bench): number[] =>
  Array.from({ length: subject.layers }, (_, layer) => layer).filter((layer) => !plan.drop.includes(layer));

export const removable = (bench: Bench): number[] =>
  keptLayers(bench).filter((layer) => !bench.subject.fixed.includes(layer));

/** The layers that could be removed now, from the lowest score up. Every rank is a place in this list. */
export const ranked = (bench: Bench, { score }: LayerScores): number[] =>
  removable(bench)
    .filter((layer) => typeof score[layer] === "number")
    .sort((a, b) => (score[a] ?? 0) - (score[b] ?? 0));

export const isExporting = ({ prune }: Pick<State, "prune">): boolean => prune.lastExport?.outcome === null;

/** How many more layers could go. */
export const mostRemovable = ({ subject, plan }: Bench): number =>
  subject.layers - plan.drop.length - Math.max(1, subject.fixed.length);

export const measuredText = ({ source, window, windows }: Corpus): CorpusChoice => ({ source, window, windows });

const fittingText = ({ source, window, windows }: Corpus, count: number): CorpusChoice => ({
  source,
  window,
  windows: count,
  skip: windows,
});

export const planSpec = ({ drop, heal }: Plan, corpus: Corpus): PlanSpec => ({
  drop: [...drop],
  heal: heal && drop.length ? fittingText(corpus, corpus.healWindows) : null,
});

/** Damage is that of each further removal, unhealed. The cosine scores are the whole model's. */
export const scoresQuestion = ({ corpus, plan }: Bench, task: ScoreKind): Question => ({
  task,
  corpus: measuredText(corpus),
  plan: { drop: task === "damage" ? [...plan.drop] : [] },
});

const distillSpec = ({ source, window, windows }: Corpus, tokens: number): DistillSpec => ({
  tokens,
  source,
  window,
  skip: windows,
});

/** The distillation that evaluations and exports are of. */
export const distilledBy = ({ corpus, distill }: Bench): DistillSpec | null =>
  distill && !distill.stopped ? distillSpec(corpus, distill.tokens) : null;

/** `measure` is always of the cuts alone, so that plans can be compared while one is being distilled. */
export function planQuestion(
  bench: Bench,
  task: "measure" | "evaluate" | "pairs" | "export",
  plan = bench.plan,
): Question {
  const distill = task !== "measure" && plan === bench.plan && distilledBy(bench);
  return { task, corpus: measuredText(bench.corpus), plan: planSpec(plan, bench.corpus), ...(distill && { distill }) };
}

/** Also of one that is stopped. */
export const distillQuestion = (bench: Bench): Question | null =>
  bench.distill && {
    ...planQuestion(bench, "measure"),
    task: "distill",
    distill: distillSpec(bench.corpus, bench.distill.tokens),
  };

/** Whether one was asked for, and has not ended well. */
export function isDistilling(state: Model & Pick<State, "findings">, bench: Bench): boolean {
  const question = distilledBy(bench) && distillQuestion(bench);
  return question !== null && findingOf(state, question)?.state !== "done";
}

/** The budget that was last asked for, so that asking again after an undo finds its checkpoint. */
export function budgetOf({ log }: Bench): number {
  const last = log.findLast(({ action }) => action.type === "distill")?.action;
  return last?.type === "distill" ? last.tokens : USUAL_TOKENS;
}

export const searchQuestion = ({ corpus, plan }: Bench, count: number): Question => ({
  task: "search",
  corpus: fittingText(corpus, corpus.windows),
  plan: { drop: [...plan.drop] },
  count,
});

const digests = new WeakMap<object, string>();

/** Thousands of pairs would make a key too long to save. This is FNV-1a of their JSON, in 64 bits. */
function digestOf(pairs: object): string {
  let digest = digests.get(pairs);
  if (digest) return digest;
  let hash = 0xcbf29ce484222325n;
  for (const byte of new TextEncoder().encode(JSON.stringify(pairs)))
    hash = BigInt.asUintN(64, (hash ^ BigInt(byte)) * 0x100000001b3n);
  digests.set(pairs, (digest = hash.toString(36)));
  return digest;
}

/** A finding is filed under all that it depends on, so that it can't be taken for another's. */
export function keyOf({ status }: Model, { task, corpus, plan, count, distill, pairs, metric }: Question): string {
  const more = [distill, pairs && digestOf(pairs), metric].filter(Boolean);
  return JSON.stringify([status?.model?.fingerprint, status?.model?.dtype, task, corpus, plan, count, ...more]);
}

export const findingOf = (state: Model & Pick<State, "findings">, question: Question): Finding | undefined =>
  state.findings[keyOf(state, question)];

export const resultOf = (finding: Finding | undefined): PruneResult | null =>
  finding?.state === "done" ? finding.result : null;

/** Null until they have been measured. */
export function scoresOf(state: State, kind: ScoreKind = state.prune.score): LayerScores | null {
  const bench = benchOf(state);
  return (bench && resultOf(findingOf(state, scoresQuestion(bench, kind)))?.scores) ?? null;
}

/** The plan with more layers gone, or null if none would be left. */
export function planWithout(bench: Bench, layers: readonly number[]): Plan | null {
  const { plan, subject } = bench;
  const drop = ascending([...plan.drop, ...wholeBlocks(bench, layers)]);
  return drop.length < subject.layers ? { ...plan, drop } : null;
}

/** The plan under which a recording was made. A branch or a rerun has that of the recording it came from. */
export function planOfRecording(steps: Step[], id: string | null | undefined): PlanSpec | null {
  const at = steps.findIndex(({ job }) => job.id === id);
  const job = steps[at]?.job;
  if (!job) return null;
  if ("plan" in job && job.plan) return job.plan;
  return "recording" in job ? planOfRecording(steps.slice(0, at), job.recording) : null;
}

export const samePlan = (a: PlanSpec | null, b: PlanSpec | null): boolean => JSON.stringify(a) === JSON.stringify(b);

export const planText = ({ drop = [], heal }: PlanSpec, distilled = false): string =>
  `without ${layersText(drop)}${heal ? ", healed" : ""}${distilled ? `${heal ? " and" : ","} distilled` : ""}`;

/** The plan that Explore and Chat are to run, if it is the loaded model's. */
export const previewPlan = ({ prune: { preview }, status }: Pick<State, "prune" | "status">): PlanSpec | null =>
  preview && preview.fingerprint === status?.model?.fingerprint ? preview.plan : null;
