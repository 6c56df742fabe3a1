/** The tools that are always offered. Two of them stage something, and they are an agent's only way to the store. */

import * as z from "zod/mini";

import { dispatch } from "../shell/commands";
import { quote } from "../charts/text";
import { Refusal } from "../api/source";
import { requireBench } from "../prune/state/acting";
import { planDocument, pythonCode, shellCommand } from "../prune/state/documents";
import { MOST_REASON, without } from "../prune/state/reducer";
import { findingOf, planQuestion, removable, resultOf } from "../prune/state/select";
import { SCORES } from "../prune/state/types";
import { getState } from "../shell/state/store";
import { measured, qualityReport, scoreReport } from "./reports";
import { defineTool } from "./tool";

const RECENT = 10;
const BOUNDARY =
  "You may stage or clear a proposal, and open or close the export drawer. Only the person removes, restores, undoes, distils or exports.";

export const described = <T extends z.ZodMiniType>(schema: T, description: string): T =>
  schema.check(z.describe(description));

export const scoreInput = described(
  z.optional(z.enum(SCORES)),
  "The default is the score on show. Only damage measures the output, and it is the slowest.",
);

const onShow = (): boolean => getState().workspace === "prune";

async function stage(line: string): Promise<void> {
  const { ok, text } = await dispatch(line, "agent");
  if (!ok) throw new Refusal(text);
}

const workspaceState = defineTool({
  name: "get_workspace_state",
  title: "Read the workspace",
  description:
    "Read the pruning workspace: the model, the committed plan and its damage if that has been measured, the selected " +
    "and held layers, the proposal, the corpus and the latest actions. Layers are numbered from 0 as in the whole model.",
  when: "always",
  input: {},
  async run(_, { bench }) {
    const state = getState();
    const { subject, plan, proposal, corpus, log } = bench;
    const known = resultOf(findingOf(state, planQuestion(bench, "measure")));
    return {
      model: { id: subject.id, revision: state.status?.model?.revision, layers: subject.layers },
      on_show: onShow(),
      plan: { removed: plan.drop, heal: plan.heal },
      measured: known && qualityReport(plan, known),
      removable: removable(bench),
      selected: bench.selected,
      held: bench.held?.layer ?? null,
      proposal,
      export_drawer_open: bench.exportOpen,
      score_on_show: state.prune.score,
      corpus: { name: corpus.name, window: corpus.window, windows: corpus.windows },
      recent_actions: log.slice(-RECENT).map(({ actor, input, text }) => ({ actor, input, text })),
      boundary: BOUNDARY,
    };
  },
});

const rankCandidates = defineTool({
  name: "rank_pruning_candidates",
  title: "Rank the layers",
  description:
    "Measure a score for every layer and list those that could still be removed, lowest first. Scores of single " +
    "layers don't add up. Quote the result's caveat with its numbers.",
  when: "always",
  input: {
    score: scoreInput,
    limit: described(z.optional(z.int().check(z.minimum(1), z.maximum(1000))), "How many to list. The default is 5."),
  },
  run: ({ score = getState().prune.score, limit = 5 }, call) =>
    scoreReport(call, score, (order) => order.slice(0, limit)),
});

const previewPlan = defineTool({
  name: "preview_pruning_plan",
  title: "Propose layers",
  description:
    "Show layers as a ghost proposal, beyond those already removed, in place of any earlier proposal. An empty list " +
    "clears it. This removes nothing: only the person can accept a proposal.",
  when: "always",
  stages: true,
  input: {
    layers: described(z.array(z.int().check(z.minimum(0))).check(z.maxLength(1000)), "Layers that are in the stack."),
    reason: described(z.optional(z.string().check(z.maxLength(MOST_REASON))), "Shown to the person, as your words."),
    measure: described(z.optional(z.boolean()), "Also measure the model with these layers gone as well."),
  },
  async run({ layers, reason, measure }, call) {
    const plan = without(call.bench, layers);
    if (layers.length) await stage(`prune propose ${layers.join(",")}${reason ? ` --reason ${quote(reason)}` : ""}`);
    else if (call.bench.proposal) await stage("prune dismiss");
    const staged = { proposal: requireBench().proposal, removed: call.bench.plan.drop, on_show: onShow() };
    return { ...staged, ...(measure && { if_accepted: await measured(call, plan) }) };
  },
});

const validatePlan = defineTool({
  name: "validate_current_plan",
  title: "Check the plan",
  description:
    "Check the committed plan by running the model without its layers: its perplexity if it has one, and its damage against " +
    "the whole model, with warnings. Valid means that it runs and can be exported, not that the model is still good.",
  when: "always",
  input: {},
  async run(_, call) {
    const { plan, proposal, held } = call.bench;
    if (!plan.drop.length)
      return { valid: false, problems: ["The plan removes no layer."], warnings: [], measured: null };
    const found = await measured(call, plan);
    const warnings = [
      ...found.notices,
      found.evidence.self_sampled && "It was measured on the model's own samples. The person can choose a real text.",
      !found.held_out && "It was measured on the text that it was healed on.",
      !plan.heal && "Healing is off. It often wins back part of the damage.",
      proposal && "The proposal is not part of the plan until the person accepts it.",
      held && `Layer ${held.layer} is held, and is not part of the plan until the person drops it in the tray.`,
    ].filter(Boolean);
    return { valid: true, problems: [], warnings, measured: found };
  },
});

const prepareExport = defineTool({
  name: "prepare_export_plan",
  title: "Prepare the export",
  description:
    "Open the export drawer, and return the committed plan with the command and the code that would export it. It " +
    "writes, copies and downloads nothing: the person does that from the drawer.",
  when: "always",
  stages: true,
  input: { open: described(z.optional(z.boolean()), "False closes the drawer instead.") },
  async run({ open = true }, { bench }) {
    if (open && !bench.plan.drop.length)
      throw new Refusal(
        "The plan removes no layer, so there is nothing to export. Propose some for the person to accept.",
      );
    await stage(`prune drawer ${open ? "open" : "close"}`);
    const state = getState();
    const drawer = { export_drawer_open: requireBench().exportOpen, on_show: onShow() };
    return open
      ? { ...drawer, plan: planDocument(state), command: shellCommand(state), python: await pythonCode(state) }
      : drawer;
  },
});

export const PLAN_TOOLS = [workspaceState, rankCandidates, previewPlan, validatePlan, prepareExport];
