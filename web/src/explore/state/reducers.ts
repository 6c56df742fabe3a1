/** Pure changes of state. */

import type { ModelInfo, Step, Unit } from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import type { Loaded, State } from "../../shell/state/store";
import { HEAT_PARTS } from "./select";
import type { Run, View } from "./types";

/** Level 1 after one more batch, which holds the positions from `header.start` on. */
export function extend(before: Loaded | null, { header, data }: Batch): Loaded {
  const { info, start } = header;
  if (!info) throw new Error("A level 1 batch came without its recording's description.");
  const kept = before?.info.id === info.id ? before : null;
  const [length, added, old] = [info.n_positions, header.shape[2] ?? 0, kept?.info.n_positions ?? 0];
  const heat = new Float32Array(info.model.n_layers * HEAT_PARTS * length);
  for (let row = 0; row < info.model.n_layers * HEAT_PARTS; row++) {
    if (kept) heat.set(kept.heat.subarray(row * old, row * old + Math.min(old, start)), row * length);
    heat.set(data.subarray(row * added, (row + 1) * added), row * length + start);
  }
  return {
    info: { ...info, image: info.image ?? kept?.info.image ?? null },
    heat,
    predictions: { ...kept?.predictions, ...header.predictions },
  };
}

/** The steps, with a cancelled one asking for just the tokens that it made, so that repeating it gives the same text. */
export const cutShort = (steps: Step[], id: string, frames: number): Step[] =>
  steps.map((step) =>
    step.job.id === id && step.job.type !== "rerun" ? { ...step, job: { ...step.job, max_tokens: frames } } : step,
  );

/** Show a batch. A playhead at the end stays at the end; one that the user moved back stays where it is. */
export function receive(state: State, batch: Batch, position: "end" | "keep"): Partial<State> {
  const loaded = extend(state.loaded, batch);
  const { info } = loaded;
  const growing = state.loaded?.info.id === info.id;
  const atEnd = growing ? state.position === (state.loaded?.info.n_positions ?? 0) - 1 : position === "end";
  const runs = state.runs.map((run) => (run.shown === info.id ? { ...run, tokens: info.tokens } : run));
  const next = {
    loaded,
    runs,
    position: atEnd ? info.answer_position : Math.min(state.position, info.n_positions - 1),
  };
  return growing ? next : { ...next, ...fitTo(state, info.model, info.n_positions) };
}

export function exists({ kind, layer, index, key }: Unit, model: ModelInfo, length: number): boolean {
  const found = model.layers[layer];
  if (!found || kind === "layer") return Boolean(found);
  const counts = { neuron: found.d_mlp, expert: found.n_experts, head: found.n_heads, edge: found.n_heads };
  return index < counts[kind] && (kind !== "edge" || key < length);
}

/** Let go of whatever points past the end of another model or prompt. */
export function fitTo(state: State, model: ModelInfo, length: number): Partial<State> {
  const { view, selection } = state;
  const layer = model.layers[view.layer];
  const fits = layer && view.head < Math.max(1, layer.n_heads) && (view.cut ?? 0) < model.n_layers;
  const sameStack = (state.loaded?.info.model.n_layers ?? model.n_layers) === model.n_layers;
  return {
    view: fits ? view : { level: 1, layer: 0, block: null, head: 0, cut: null },
    flights: state.flights + (fits && sameStack ? 0 : 1),
    selection: selection && exists(selection, model, length) ? selection : null,
    highlights: state.highlights.filter((unit) => exists(unit, model, length)),
  };
}

/** Change the view, and send the camera there. */
export const fly = (state: State, changes: Partial<View>): Partial<State> => ({
  view: { ...state.view, ...changes },
  flights: state.flights + 1,
});

export const updateRun = (state: State, number: number, changes: Partial<Run>): Partial<State> => ({
  runs: state.runs.map((run) => (run.number === number ? { ...run, ...changes } : run)),
});

/** The view that shows a unit best. */
export function viewOf(unit: Unit): Partial<View> {
  const { kind, layer, index } = unit;
  if (kind === "layer") return { level: 2, layer, block: null, cut: null, head: 0 };
  if (kind === "neuron" || kind === "expert") return { level: 3, layer, block: "mlp", cut: null, head: 0 };
  return { level: kind === "edge" ? 3 : 2, layer, block: "attn", head: index, cut: null };
}
