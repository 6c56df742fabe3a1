/** The colour scale of each quantity. Ranges come from the whole recording or are fixed, so they hold still in playback. */

import type { ScoredPart, WhyReport } from "../api/messages.generated";
import type { Batch } from "../api/source";
import { changeAt, HEAT_PARTS, heatAt } from "./state/select";
import type { Loaded } from "../shell/state/store";
import type { Details, Display, Quantity } from "./state/types";
import type { Scale } from "../charts/scale";
import { range, robustRange } from "../charts/statistics";
import { shorten, visible } from "../charts/text";
import { partName } from "../why/names";

const TAIL = 0.01;
const Z_REACH = 8;
const NEURON_REACH = 16;
/** A few scores dwarf the rest, so their colours go by the square root. */
const SCORE_CONTRAST = 0.5;
/** So many of the model's strongest heads or neurons may lie past the range. */
const CLIPPED_PARTS = 2;

const styled = ({ palette, contrast, thresholds }: Display, quantity: Quantity) => ({
  palette,
  contrast,
  threshold: thresholds[quantity],
});
const centred = (reach: number) => ({ low: -reach, high: reach, mapping: "signed" as const });
const ranges = new WeakMap<Float32Array, [number, number]>();

/** Over the block, attention and MLP parts of [layer, part, pos], without position 0. */
function heatRange(
  data: Float32Array,
  [layers = 0, parts = 0, length = 0]: number[],
  signed: boolean,
): [number, number] {
  let found = ranges.get(data);
  if (!found) {
    const values: number[] = [];
    for (let row = 0; row < layers * parts; row++) {
      for (let position = length > 1 ? 1 : 0; row % parts < 3 && position < length; position++) {
        const size = Math.abs(data[row * length + position] ?? NaN);
        if (size > 0) values.push(size);
      }
    }
    const [low, high] = robustRange(values, TAIL) ?? [0.1, 1];
    ranges.set(data, (found = signed ? [0, Math.max(high, 1e-3)] : [low, Math.max(high, low * 1.01)]));
  }
  return found;
}

export function heatScale({ heat, info }: Loaded, difference: Batch | undefined, display: Display): Scale {
  const common = { ...styled(display, "heat"), note: "token 0 is left out of the range" };
  if (difference) {
    const reach = heatRange(difference.data, difference.header.shape, true)[1];
    return { ...common, ...centred(reach), quantity: "Change in what is added", units: "L2 norm, B − A" };
  }
  const [low, high] = heatRange(heat, [info.model.n_layers, HEAT_PARTS, info.n_positions], false);
  return { ...common, low, high, mapping: "log", quantity: "Added to the stream", units: "L2 norm, log scale" };
}

export function attentionScale(display: Display, comparing: boolean, zScored = false): Scale {
  const common = styled(display, "attention");
  if (zScored)
    return {
      ...common,
      ...centred(Z_REACH),
      quantity: comparing ? "Change in attention" : "Attention",
      units: "z-score in the layer",
    };
  // A threshold that was set in z-scores means nothing for weights.
  const threshold = display.zScoredAttention ? 0 : common.threshold;
  if (comparing)
    return { ...common, threshold, ...centred(0.5), quantity: "Change in attention", units: "weight, B − A" };
  return { ...common, threshold, low: 0, high: 1, mapping: "linear", quantity: "Attention", units: "weight" };
}

export function neuronScale(display: Display, comparing: boolean, routed: boolean): Scale {
  const routing = {
    ...styled(display, "mlp"),
    quantity: comparing ? "Change in routing" : "Expert routing",
    units: "weight",
  };
  if (routed) return comparing ? { ...routing, ...centred(1) } : { ...routing, low: 0, high: 1, mapping: "linear" };
  const quantity = comparing ? "Change in activation" : "Neuron activation";
  return {
    ...styled(display, "mlp"),
    ...centred(comparing ? Z_REACH : NEURON_REACH),
    quantity,
    units: comparing ? "layer σ, B − A" : "z-score in the layer",
  };
}

/** What each head writes, in a layer that has no pattern to show. */
export function headOutputScale({ data, query }: Batch, display: Display): Scale {
  const most = Number(
    (data.reduce((a, b) => (Number.isFinite(b) ? Math.max(a, Math.abs(b)) : a), 0) || 1).toPrecision(2),
  );
  const common = { ...styled(display, "heat"), threshold: 0 };
  if (query?.against)
    return { ...common, ...centred(most), quantity: "Change in head output", units: "‖z W_O‖, B − A" };
  return { ...common, low: 0, high: most, mapping: "linear", quantity: "Head output", units: "‖z W_O‖" };
}

function scoreScale({ question }: WhyReport, display: Display, reach: number): Scale {
  const { part, target, against, units } = question;
  const name = (token: string) => shorten(visible(token), 14);
  const answer = part ? partName(part) : name(target) + (against === null ? "" : ` over ${name(against)}`);
  return {
    ...styled(display, "contribution"),
    ...centred(Number((reach || 1).toPrecision(2))),
    contrast: display.contrast * SCORE_CONTRAST,
    quantity: `Contribution to ${answer}`,
    units,
  };
}

/** Level 1 by contribution. Its range waits for the scores. */
export function blockScoreScale(report: WhyReport, scores: Batch | undefined, display: Display): Scale {
  const reach = scores ? heatRange(scores.data, scores.header.shape, true)[1] : 1;
  return scoreScale(report, display, reach);
}

/** The range is that of the whole model, so that layers compare. */
export function partScoreScale(report: WhyReport, parts: "heads" | "neurons", display: Display): Scale {
  const listed: ScoredPart[] = report[parts];
  const reach = Math.abs((listed[CLIPPED_PARTS] ?? listed[0])?.score ?? 0);
  return scoreScale(report, display, reach);
}

/** The circuit's nodes. None is clipped or hidden. */
export function circuitScale(report: WhyReport, display: Display): Scale {
  const parts = [...report.heads, ...report.neurons, ...(report.diagram?.nodes.slice(0, -1) ?? [])];
  const most = Math.max(0, ...parts.map(({ part, score }) => (part.layer === null ? 0 : Math.abs(score))));
  const digit = 10 ** (Math.floor(Math.log10(most || 1)) - 1);
  return { ...scoreScale(report, display, Math.ceil(most / digit) * digit), threshold: 0 };
}

/** Five times the typical size of one coordinate of the stream, or of its change. */
export function streamScale(loaded: Loaded, layer: number, difference: Batch | undefined, display: Display): Scale {
  const { n_positions: length, model } = loaded.info;
  const norm = (position: number) =>
    difference ? changeAt(difference, layer, HEAT_PARTS, position) : heatAt(loaded, layer, 3, position);
  const typical = robustRange(range(length > 1 ? 1 : 0, length).map(norm), difference ? 0 : 0.5 - 1e-9)?.[1] || 1;
  const reach = Number(((5 * typical) / Math.sqrt(model.d_model * model.n_streams)).toPrecision(2));
  return {
    ...styled(display, "stream"),
    ...centred(reach),
    quantity: `Stream after layer ${layer}`,
    units: difference ? "B − A" : "raw value",
  };
}

/** The comparison's level 1, if it belongs to the recording on show. */
export const differenceOf = (loaded: Loaded, batch: Batch | undefined): Batch | undefined =>
  batch?.header.recording === loaded.info.id && batch.header.shape[2] === loaded.info.n_positions ? batch : undefined;

/** The stream at the cut, with its scale. In a comparison that takes level 1's difference, so it waits for that. */
export function cutOf(
  loaded: Loaded,
  { stream, difference: held }: Details,
  cut: number | null,
  display: Display,
): { batch: Batch; scale: Scale } | null {
  const difference = differenceOf(loaded, held);
  if (cut === null || stream?.query?.layer !== cut || Boolean(stream.query.against) !== Boolean(difference))
    return null;
  return { batch: stream, scale: streamScale(loaded, cut, difference, display) };
}
