/** Prune's scores and measurements, as colours and as words. */

import type { Evidence, LayerScores, MeanScore, Mechanism, PairCost, Quality } from "../../api/messages.generated";
import type { ScoreKind } from "../state/types";
import type { PaletteName } from "../../charts/palettes";
import type { Scale } from "../../charts/scale";
import { number, percent, plural } from "../../charts/text";

export const SCORE_NAMES: Record<ScoreKind, { title: string; word: string; units: string }> = {
  block_influence: { title: "Block Influence", word: "influence", units: "1 − cosine" },
  angular_distance: { title: "Angular distance", word: "angle", units: "angle / π" },
  damage: { title: "Damage", word: "damage", units: "KL, nats" },
};

type Measure = LayerScores["measure"];

/** What damage is: the KL of words or classes, or else what an embedding or a head with no softmax has. */
export const MEASURES: Record<Measure, string> = {
  kl: "KL, nats",
  cosine_distance: "1 − cosine",
  logit_change: "Mean logit change",
};

/** The one of those that was measured. */
export function damageOf(found: Quality): { title: string; value: number | null } {
  const measure = (Object.keys(MEASURES) as Measure[]).find((each) => typeof found[each] === "number") ?? "kl";
  return { title: MEASURES[measure], value: found[measure] };
}

/** The first and last layers often score many times the rest, which a linear scale would leave all alike. */
export function scaleOf(kind: ScoreKind, { score, measure }: LayerScores, palette: PaletteName): Scale | null {
  const values = score.filter((value): value is number => value !== null && Number.isFinite(value));
  if (!values.length) return null;
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const log = least > 0 && most / least > 8;
  const { title } = SCORE_NAMES[kind];
  const units = kind === "damage" ? MEASURES[measure] : SCORE_NAMES[kind].units;
  return {
    quantity: title,
    units: log ? `${units}, log scale` : units,
    low: log ? least : Math.min(0, least),
    high: most > 0 ? most : 1,
    mapping: log ? "log" : "linear",
    palette,
    contrast: 1,
    threshold: 0,
  };
}

export const count = (value: number): string =>
  new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(value);

export function evidenceText({ n_tokens, n_texts, corpus, self_sampled }: Evidence): string {
  if (n_texts) return `${plural(n_texts, "text")} of ${corpus}`;
  const text = self_sampled ? "self-sampled text" : corpus;
  return `${n_tokens.toLocaleString("en")} tokens of ${text}`;
}

/** Texts are counted only for a model that predicts no words. */
export const topName = ({ evidence }: Quality): string => (evidence.n_texts ? "class" : "token");

export const qualityText = (found: Quality): string =>
  [
    ...(found.evidence.n_texts
      ? []
      : [`Perplexity ${number(found.original_perplexity, 3)} → ${number(found.perplexity, 3)}`]),
    found.kl === null ? `${damageOf(found).title} ${number(damageOf(found).value, 3)}` : `KL ${number(found.kl, 3)}`,
    ...(found.top1_agreement === null ? [] : [`same top ${topName(found)} ${percent(found.top1_agreement)}`]),
    `parameters ${count(found.original_n_parameters)} → ${count(found.n_parameters)}`,
  ].join(", ") + `, on ${evidenceText(found.evidence)}.`;

export const kindText = ({ kind }: Mechanism): string => kind.replaceAll("_", "-");

const named = (heads: string[]): string => `(${heads.length > 1 ? "heads" : "head"} ${heads.join(", ")})`;

export function lossText({ removed, weakened, of }: Mechanism): string {
  if (!of) return "none found";
  const lost = removed.length ? `lost ${removed.length} of ${of} ${named(removed)}` : `lost none of ${of}`;
  return weakened.length ? `${lost}; ${weakened.length} kept but under half as strong ${named(weakened)}` : lost;
}

export const intervalText = ({ low, high }: MeanScore): string =>
  low === null || high === null ? "none from one pair" : `${number(low, 3)} to ${number(high, 3)}`;

export const rightText = ({ original_n_right, n_right, n_pairs }: PairCost): string =>
  `The right answer leads in ${n_right} of ${n_pairs}, and on the whole model in ${original_n_right}.`;
