/** Measurements as an agent is told them. A number leaves here only beside its evidence and its caveat. */

import type { Evidence, PruneResult } from "../api/messages.generated";
import { ask, present } from "../prune/state/measuring";
import { planQuestion, ranked, scoresQuestion } from "../prune/state/select";
import type { Plan, ScoreKind } from "../prune/state/types";
import type { Call } from "./tool";

const MEANINGS: Record<ScoreKind, string> = {
  block_influence: "1 minus the mean cosine of the block's input and output, in the whole model. Lower turns less.",
  angular_distance: "The angle across the block at a window's last token, over pi, in the whole model.",
  damage: "KL in nats from the whole model, with this layer gone as well as the plan's, unhealed. Lower harms less.",
};

const DAMAGES = {
  kl: "KL of the classes in nats",
  cosine_distance: "1 minus the cosine with the embedding",
  logit_change: "Mean size of a logit's change",
};

export interface Row {
  layer: number;
  value: number | null;
  /** Among the layers that could be removed now; 1 has the lowest score. */
  rank: number | null;
  /** For damage. */
  perplexity?: number | null;
}

const backing = ({ caveat, ...evidence }: Evidence) => ({ evidence, caveat });

/** One score, for the layers that `choose` picks from those in order of rank. */
export async function scoreReport({ bench, signal }: Call, kind: ScoreKind, choose: (order: number[]) => number[]) {
  const scores = present((await ask(scoresQuestion(bench, kind), signal)).scores);
  const order = ranked(bench, scores);
  const layers = choose(order).map((layer): Row => ({
    layer,
    value: scores.score[layer] ?? null,
    rank: order.indexOf(layer) + 1 || null,
    ...(scores.perplexity && { perplexity: scores.perplexity[layer] ?? null }),
  }));
  const meaning =
    kind === "damage" && scores.evidence.n_texts
      ? MEANINGS.damage.replace("KL in nats", DAMAGES[scores.measure])
      : MEANINGS[kind];
  const context = { meaning, already_removed: bench.plan.drop, ranked_among: order.length };
  return { score: kind, ...context, layers, ...backing(scores.evidence) };
}

export function qualityReport({ drop, heal }: Plan, { quality, notices }: PruneResult) {
  const { evidence, ...all } = present(quality);
  const figures: Partial<typeof all> = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null));
  return { removed: drop, heal, ...figures, notices, ...backing(evidence) };
}

/** Runs the model without the plan's layers. */
export const measured = async ({ bench, signal }: Call, plan: Plan) =>
  qualityReport(plan, await ask(planQuestion(bench, "measure", plan), signal));
