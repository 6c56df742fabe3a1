/** The scales that the scene is drawn with, and a caption for it. */

import type { Scale } from "../charts/scale";
import {
  attentionScale,
  blockScoreScale,
  circuitScale,
  differenceOf,
  headOutputScale,
  heatScale,
  neuronScale,
  partScoreScale,
  streamScale,
} from "./scales";
import { number } from "../charts/text";
import { circuitOnShow, colouredBy, type ColouringInputs } from "./state/colouring";
import { isBare, layerOf } from "./state/select";
import type { State } from "../shell/state/store";

/** As `MOST_EXACT` in views/quantities.py. */
const MOST_EXACT_TOKENS = 512;

export function scalesOf(state: ColouringInputs & Pick<State, "loaded" | "details">): Scale[] {
  const { loaded, view, display, details, compare } = state;
  if (!loaded) return [];
  const difference = differenceOf(loaded, details.difference);
  const report = colouredBy(state)?.report;
  const bare = view.level === 2 && isBare(layerOf(state));
  if ((bare || (view.level === 1 && view.cut === null)) && report)
    return [
      !bare && circuitOnShow(state) ? circuitScale(report, display) : blockScoreScale(report, details.scores, display),
    ];
  if (view.level === 1 || bare)
    return [
      view.cut === null ? heatScale(loaded, difference, display) : streamScale(loaded, view.cut, difference, display),
    ];
  // These levels draw their own differences, which may arrive before level 1's.
  const [layer, comparing] = [layerOf(state), compare !== null];
  const attention = attentionScale(display, comparing, view.level === 2 && display.zScoredAttention);
  const note = attention.threshold
    ? `${view.level === 2 ? "arcs" : "edges"} from ${number(attention.threshold)}`
    : undefined;
  const showsHeads = view.block !== "mlp" && !layer?.no_attention;
  const showsNeurons = (view.level === 2 ? view.block !== "attn" : view.block === "mlp") && !layer?.no_neurons;
  const outputs = view.level === 2 && view.block !== "mlp" && layer?.no_attention && layer.has_heads;
  if (report) {
    const [weights, scores] = [
      view.level === 2 || !details.sources?.query?.why,
      partScoreScale(report, "heads", display),
    ];
    const untold = view.level === 3 ? { note: "only heads in the graph have scores by token" } : { note };
    // Side by side there is no room to name the answer.
    const named = (scale: Scale, quantity: string) => (view.level === 2 && showsHeads ? { ...scale, quantity } : scale);
    return [
      ...(showsHeads && weights ? [{ ...attention, threshold: 0, ...untold }] : []),
      ...(outputs || (showsHeads && (view.level === 2 || !weights)) ? [named(scores, "Head contribution")] : []),
      ...(showsNeurons ? [named(partScoreScale(report, "neurons", display), "MLP contribution")] : []),
    ];
  }
  const scales: Scale[] = [
    ...(showsHeads ? [{ ...attention, threshold: 0, note }] : []),
    ...(outputs && details.headScores ? [headOutputScale(details.headScores, display)] : []),
    ...(showsNeurons ? [neuronScale(display, comparing, Boolean(layer?.n_experts))] : []),
  ];
  const last = scales.at(-1);
  if (last && loaded.info.n_positions > MOST_EXACT_TOKENS)
    last.note = [last.note, "z-scores use a sample of the tokens"].filter(Boolean).join("; ");
  return scales;
}

export function captionOf(state: ColouringInputs & Pick<State, "loaded">): string {
  const [{ loaded, view }, why] = [state, circuitOnShow(state)];
  if (why && view.level === 1) return `${loaded?.info.model.id}: ${why.report.sentences[0] ?? "a circuit"}`;
  const { level, layer, block, head, cut } = view;
  const opened =
    level === 3 ? (block === "mlp" ? `the neurons of layer ${layer}` : `head ${layer}.${head}`) : `layer ${layer}`;
  const name = loaded?.info.model.layers[layer]?.name;
  return `${loaded?.info.model.id}: ${level > 1 ? opened + (name ? ` (${name})` : "") : cut === null ? "every layer and token" : `the stream after layer ${cut}`}`;
}
