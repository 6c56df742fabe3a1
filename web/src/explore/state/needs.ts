/** Which details the present view needs. Nothing else is fetched, and nothing else is kept. */

import type { Unit } from "../../api/messages.generated";
import type { ViewRequest } from "../../api/source";
import { windowOf } from "../../charts/statistics";
import type { State } from "../../shell/state/store";
import { colouredBy, hasStory } from "./colouring";
import { against, contrasted, inHead, LAYER_WINDOW, layerOf, MODEL_WINDOW } from "./select";
import type { BatchSlot, Details } from "./types";
import { looksOnlyBack } from "../../shell/state/traits";

export type Needs = Partial<
  Record<BatchSlot, ViewRequest> & { inspection: { recording: string; unit: Unit; position: number } }
>;

/** Past this, one head's whole pattern is more than 16 MB, so only its rows around the focus are fetched. */
const MOST_PATTERN_TOKENS = 2048;

/** Inside a prompt, predictions are worked out on demand: for many tokens at once, so that most steps wait for none. */
const PREDICTED_TOGETHER = 32;

export function needs(state: State): Needs {
  const { loaded, view, position, selection, details } = state;
  if (!loaded) return {};
  const { id: recording, n_positions: length } = loaded.info;
  const [other, contrast] = [against(state), contrasted(state)];
  const layer = layerOf(state);
  const inLayer = { recording, against: other, layer: view.layer };
  const why = colouredBy(state);
  const scored = why ? { why: why.id } : {};
  const found: Needs = why ? { scores: { view: "heat", recording, ...scored } } : {};

  if (!loaded.predictions[position] || loaded.info.model.traits.output === "token_class") {
    const start = position - (position % PREDICTED_TOGETHER);
    found.predictions = { view: "predictions", recording, start, stop: Math.min(length, start + PREDICTED_TOGETHER) };
  }
  if (other) found.difference = { view: "heat", recording, against: other };
  else if (contrast) found.change = { view: "heat", recording, against: contrast };
  const aligned = (other ? details.difference : details.change)?.header;
  const theirs = aligned?.recording === recording ? aligned.aligned?.[position] : null;
  if (contrast && typeof theirs === "number")
    found.before = { view: "predictions", recording: contrast, position: theirs };

  if (view.level === 1 && view.cut !== null) {
    const [start, stop] = windowOf(position, length, MODEL_WINDOW);
    found.stream = { ...inLayer, view: "stream", layer: view.cut, start, stop };
  }
  if (view.level === 2) {
    const [start, stop] = windowOf(position, length, LAYER_WINDOW);
    if (!layer?.no_attention) found.attention = { ...inLayer, view: "attention", start, stop, keys: "window" };
    if (layer?.no_attention ? layer.has_heads : why)
      found.headScores = { ...inLayer, ...scored, view: "heads", start, stop };
    if (!layer?.no_neurons) found.mlp = { ...inLayer, ...scored, view: "mlp", start, stop, normalization: "none" };
  }
  if (view.level === 3 && view.block === "mlp" && !layer?.no_neurons)
    found.neurons = { ...inLayer, ...scored, view: "neurons", position };
  if (view.level === 3 && view.block !== "mlp" && !layer?.no_attention) {
    const told = why && hasStory(why.report, view.layer, view.head, position);
    found.sources = { ...inLayer, ...(told && scored), view: "sources", head: view.head, position };
  }

  const causal = looksOnlyBack(loaded.info.model);
  if (selection && !(causal && selection.kind === "edge" && selection.key > position))
    found.inspection = { recording, unit: selection, position };
  if (selection && inHead(selection) && !loaded.info.model.layers[selection.layer]?.no_attention) {
    const [start, stop] = windowOf(position, length, LAYER_WINDOW);
    const rows = length > MOST_PATTERN_TOKENS ? { start, stop } : {};
    found.pattern = { view: "attention", recording, layer: selection.layer, head: selection.index, ...rows };
  }
  return found;
}

/** Whether a detail is of another recording, comparison or why than the one on show, so that it would pass for this one's. */
export function isOutdated(state: State, slot: keyof Details): boolean {
  const { details, loaded } = state;
  if (!details[slot]) return false;
  if (slot === "inspection") return details.inspection?.recording !== loaded?.info.id;
  const { recording, against: subtracted = null, why } = details[slot].query ?? {};
  if (slot === "before") return recording !== contrasted(state);
  if (recording !== loaded?.info.id) return true;
  if ((why || slot === "mlp" || slot === "neurons") && why !== colouredBy(state)?.id) return true;
  if (slot === "predictions" || slot === "pattern") return false;
  return subtracted !== (slot === "change" ? contrasted(state) : against(state));
}
