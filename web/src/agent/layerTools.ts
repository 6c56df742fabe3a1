/** The tools whose subject is the layer that the person has selected or is holding. None takes a layer's number. */

import * as z from "zod/mini";

import { Refusal } from "../api/source";
import { without } from "../prune/state/reducer";
import { keptLayers } from "../prune/state/select";
import { type Bench, SCORES } from "../prune/state/types";
import { getState } from "../shell/state/store";
import { described, scoreInput } from "./planTools";
import { measured, scoreReport } from "./reports";
import { defineTool } from "./tool";

const FEW = 3;

function subject(layer: number | null | undefined): number {
  if (typeof layer !== "number") throw new Refusal("The person has moved on from that layer.", "Cancelled");
  return layer;
}

function standing({ plan, proposal, held, subject: { fixed } }: Bench, layer: number): string {
  if (plan.drop.includes(layer)) return "removed";
  if (fixed.includes(layer)) return "can't be removed";
  if (held?.layer === layer) return "held";
  return proposal?.layers.includes(layer) ? "proposed" : "in the stack";
}

function neighbours(bench: Bench, layer: number): number[] {
  const kept = keptLayers(bench);
  return [kept.findLast((other) => other < layer), kept.find((other) => other > layer)].filter(
    (other) => other !== undefined,
  );
}

const explainSelected = defineTool({
  name: "explain_selected_layer",
  title: "Explain the selected layer",
  description:
    "Measure Block Influence, angular distance and damage for the layer that the person has selected, each with its " +
    "rank, evidence and caveat. It takes no layer: only the person changes the subject.",
  when: "selected",
  input: {},
  async run(_, call) {
    const layer = subject(call.bench.selected);
    return {
      layer,
      standing: standing(call.bench, layer),
      n_parameters: getState().prunable?.layer_parameters[layer],
      neighbours: neighbours(call.bench, layer),
      scores: await Promise.all(SCORES.map((kind) => scoreReport(call, kind, () => [layer]))),
    };
  },
});

const compareSelected = defineTool({
  name: "compare_selected_layer",
  title: "Compare the selected layer",
  description:
    "Compare the selected layer's score with those of its neighbours in the stack, of the weakest other layers, or " +
    "of the proposed ones. The selected layer is listed first. It takes no layer: only the person changes the subject.",
  when: "selected",
  input: {
    against: described(z.optional(z.enum(["neighbours", "weakest", "proposal"])), "The default is neighbours."),
    score: scoreInput,
  },
  async run({ against = "neighbours", score = getState().prune.score }, call) {
    const { selected, proposal } = call.bench;
    const layer = subject(selected);
    if (against === "proposal" && !proposal)
      throw new Refusal("There is no proposal. Stage one with preview_pruning_plan, or compare with something else.");
    const besides = (layers: readonly number[]) => layers.filter((other) => other !== layer);
    const others = (order: number[]) =>
      ({
        neighbours: neighbours(call.bench, layer),
        weakest: besides(order).slice(0, FEW),
        proposal: besides(proposal?.layers ?? []),
      })[against];
    return { layer, against, ...(await scoreReport(call, score, (order) => [layer, ...others(order)])) };
  },
});

const evaluateHeld = defineTool({
  name: "evaluate_held_layer",
  title: "Evaluate the held layer",
  description:
    "Run the model without the layer that the person is holding, as well as those already removed, and compare it " +
    "with the plan as it stands. It takes seconds to minutes, and is cancelled if the person lets go.",
  when: "held",
  input: {},
  async run(_, call) {
    const { held, plan } = call.bench;
    const layer = subject(held?.layer);
    const after = await measured(call, without(call.bench, [layer]));
    const before = plan.drop.length ? await measured(call, plan) : null;
    const from = before?.perplexity ?? after.original_perplexity;
    return {
      layer,
      ...(after.perplexity && from ? { perplexity_change: after.perplexity - from } : {}),
      if_removed: after,
      current_plan: before,
      caveat: after.caveat,
    };
  },
});

export const LAYER_TOOLS = [explainSelected, compareSelected, evaluateHeld];
