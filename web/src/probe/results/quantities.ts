/** What can be drawn of a result: each quantity, its caption, and the tensors that hold it. */

import { visible } from "../../charts/text";
import { factsOf, kindOf, type Result } from "./result";

export interface Quantity {
  /** As the command `quantity` takes it. */
  name: string;
  title: string;
  units: string;
  /** The tensor with each example's values; and those with their mean and its interval, if the method gives them. */
  each: string;
  summary?: [mean: string, low: string, high: string];
  /** The tensor that says which means differ from zero, allowing for the number of cells. */
  significant?: string;
  /** In half precision: the tensors with each example's limit of rounding, and with the means that are within theirs. */
  rounding?: [limit: string, within: string];
  /** One example's values are divided by its clean score minus its corrupt one. */
  normalized?: boolean;
  /** Indices that are held fixed, by axis. */
  at?: Record<string, number>;
  range: "signed" | "positive" | "share" | "rank" | "spread";
  /** Which of the keys it covers, if not all. */
  over?: "image" | "text";
  /** The site whose units the cells are, where the result doesn't name one. */
  site?: string;
}

const interval = (mean: string, stem = mean): Quantity["summary"] => [mean, `${stem}_low`, `${stem}_high`];

/** The metric's kind in words, from its Python spelling. */
export function metricName({ facts }: Result): string {
  const kinds = new Set([facts.metric ?? []].flat().map((metric) => metric.replace(/\(.*/s, "")));
  const names = new Map([
    ["LogitDiff", "logit difference"],
    ["LogProb", "log-probability"],
    ["Logit", "logit"],
    ["CenteredLogit", "centred logit"],
    ["LogOdds", "log-odds"],
    ["ClassScore", "class score"],
    ["KL", "KL divergence"],
  ]);
  return (kinds.size === 1 && names.get([...kinds].join())) || "metric";
}

function ofSweep(result: Result): Quantity[] {
  const { method, direction, estimated, notices } = result.facts;
  const metric = metricName(result);
  const effects = (prefix: string, adjective: string): Quantity[] => {
    const shared: Pick<Quantity, "each" | "range" | "significant" | "rounding"> = {
      each: `${prefix}effect`,
      range: "signed",
      significant: `${prefix}significant`,
      rounding: [`${prefix}rounding`, `${prefix}within_rounding`],
    };
    const effect = {
      ...shared,
      name: `${prefix}effect`,
      title: method === "regions" ? "effect of removing a region" : `${adjective}effect`,
      units: `change in the ${metric}`,
      summary: interval(`${prefix}mean_effect`, `${prefix}effect`),
    };
    const normalized = {
      ...shared,
      name: `${prefix}normalized`,
      title: `${adjective}normalized effect`,
      units: "effect ÷ (clean − corrupt)",
      summary: interval(`${prefix}normalized`),
      normalized: true,
    };
    if (!direction) return [effect];
    return notices.some((notice) => notice.includes("not `normalized`")) ? [effect, normalized] : [normalized, effect];
  };
  const adjective = estimated ? "estimated " : "";
  return [
    ...effects("", adjective),
    ...effects("exact_", "confirmed "),
    { name: "score", title: `${adjective}score`, units: `the ${metric} itself`, each: "score", range: "spread" },
    {
      name: "attention",
      title: "attention",
      units: "mean over layers and heads",
      each: "attention",
      range: "positive",
    },
  ];
}

function ofLens({ facts, labels }: Result): Quantity[] {
  const each = facts.quantity ?? "probs";
  const [units, range] = each === "probs" ? ["probability", "share" as const] : [each, "spread" as const];
  const tracked = (labels.token ?? []).flatMap((token, index): Quantity[] => {
    const [suffix, at] = [index ? `_${index + 1}` : "", { token: index }];
    return [
      {
        name: `rank${suffix}`,
        title: `rank of ${visible(token)}`,
        units: "1 is the top",
        each: "rank",
        at,
        range: "rank",
      },
      { name: `${each}${suffix}`, title: `${units} of ${visible(token)}`, units: "", each, at, range },
    ];
  });
  return [{ name: "top", title: "top word", units, each: `top_${each}`, at: { k: 0 }, range }, ...tracked];
}

type Row = [name: string, title: string, units: string, range: Quantity["range"], more?: Partial<Quantity>];
const LOGITS = "direct contribution, logits";
const WEIGHT = "mean attention weight";

const READINGS: Record<string, Row[]> = {
  "attention.head_scores": [
    ["induction", "induction", WEIGHT, "share"],
    ["previous_token", "previous token", WEIGHT, "share"],
    ["duplicate_token", "duplicate token", WEIGHT, "share"],
  ],
  "attention.profile": [
    ["entropy", "entropy", "nats", "positive"],
    ["concentration", "concentration", "a row's largest weight", "share"],
    ["distance", "distance", "tokens", "positive"],
    ["pixel_distance", "distance on the image", "pixels", "positive"],
  ],
  "attention.direct_logits": [
    ["head", "heads", LOGITS, "signed", { summary: interval("head_mean", "head"), significant: "head_significant" }],
    [
      "mlp",
      "MLPs",
      LOGITS,
      "signed",
      { summary: interval("mlp_mean", "mlp"), significant: "mlp_significant", site: "hook_mlp_out" },
    ],
    ["attention", "attention layers", LOGITS, "signed", { site: "hook_attn_out" }],
    ["neuron", "neurons", LOGITS, "signed"],
  ],
  "attention.attribution": [
    ["head", "heads", "attribution", "signed"],
    ["effect", "effect of a layer's attention", "S(A) − S(0)", "signed", { site: "hook_attn_out" }],
  ],
  "attention.grad_cam": [["weight", "heads' weights", "mean gradient", "signed"]],
};

function ofReading(result: Result): Quantity[] {
  const { method, quantity } = result.facts;
  const [units, range] = [quantity ?? "", method === "attention.attribution" ? "signed" : "positive"] as const;
  const own = (READINGS[method] ?? []).map(([name, title, units, range, more]): Quantity => ({
    name,
    title,
    units,
    range,
    each: name,
    ...more,
  }));
  const masses = (result.labels.group ?? []).map((group, index): Quantity => ({
    name: `mass_${group.replace(/\s/g, "_")}`,
    title: `weight on ${group}`,
    units: WEIGHT,
    each: "mass",
    at: { group: index },
    range: "share",
  }));
  const { image, tokens } = factsOf(result, 0);
  const map = { units, range, each: "map" };
  const maps: Quantity[] = [
    ...(image ? [{ ...map, name: "image", title: "map on the image", over: "image" as const }] : []),
    ...(!image || tokens.length > image.positions.length + 1
      ? [{ ...map, name: "map", title: "map on the tokens", over: "text" as const }]
      : []),
    { ...map, name: "by_layer", title: "map by layer", each: "by_layer", site: "hook_attn_out" },
  ];
  return method === "attention.profile" ? [...own, ...masses, ...maps] : [...maps, ...own];
}

/** The one to show first comes first. */
export function quantitiesOf(result: Result): Quantity[] {
  const kind = kindOf(result);
  const listed = kind === "sweep" ? ofSweep : kind === "lens" ? ofLens : kind === "reading" ? ofReading : () => [];
  return listed(result).filter(({ each, summary }) => result.tensors[each] ?? result.tensors[summary?.[0] ?? ""]);
}
