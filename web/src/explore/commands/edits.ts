/** Commands that change the model's activations and run it again. */

import type { Part } from "../../probe/results/parts";
import { plural, unitName } from "../../charts/text";
import type { AblationRequest, EditSpec, Unit } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { branch, describeEdit, requireRun, setEdits, TOWER } from "../state/editing";
import { newId, requireIdle, restore } from "../../shell/state/recordings";
import { server, serverWithModel } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import type { PageEdit } from "../state/types";
import { type Arguments, atFirst, indexIn, numberIn, requireLoaded, wholeIn } from "../../shell/commands/arguments";
import { ablateUnit } from "../../features/commands/features";
import { indexNames } from "../../features/commands/indexes";
import { layEdit } from "./intervening";
import type { Command } from "../../shell/commands/registry";
import { generated, maxTokensOf } from "./running";
import { ablateWord } from "../../chat/commands/thoughts";

const group = "Edit";
const KINDS = ["head", "neuron", "expert", "layer"] as const;
const FEWEST_BRANCH_TOKENS = 20;

const MODES = ["zero", "mean", "resample"] as const;

export interface Change extends Pick<Part, "heads" | "block"> {
  unit: Unit;
  token: number | null;
  /** Null to ablate. */
  factor: number | null;
  mode: (typeof MODES)[number];
  /** Whether the unit is one of the vision tower's. */
  tower?: boolean;
  /** For an expert: one of its own neurons, in place of its routing weight. */
  neuron?: number;
}

export function ablationMode(args: Arguments): Change["mode"] {
  const given = args.flag("with") ?? "zero";
  const mode = MODES.find((name) => name === given);
  if (!mode) throw new Refusal(`--with is one of ${MODES.join(", ")}, not "${given}".`);
  return mode;
}

function specFor({ unit: { kind, layer, index }, heads = [index], block, factor, neuron }: Change): EditSpec {
  const operation = factor === null ? { op: "zero" } : { op: "scale", tensors: { value: factor } };
  if (kind === "layer")
    return block
      ? { site: `blocks.${layer}.hook_${block}_out`, ...operation }
      : { site: `blocks.${layer}`, op: "skip" };
  if (neuron !== undefined)
    return { site: `blocks.${layer}.mlp.experts.${index}.hook_post`, neurons: [neuron], ...operation };
  if (kind === "expert") return { site: `blocks.${layer}.mlp.hook_router`, neurons: [index], ...operation };
  if (kind === "neuron") return { site: `blocks.${layer}.mlp.hook_post`, neurons: [index], ...operation };
  return { site: `blocks.${layer}.attn.hook_z`, heads, ...operation };
}

function textFor({ unit, heads, block, factor, mode, tower, neuron }: Change): string {
  const half = block ? `'s ${block === "mlp" ? "MLP" : "attention"}` : "";
  const own = heads ? `heads ${heads.map((head) => `${unit.layer}.${head}`).join(", ")}` : unitName(unit) + half;
  const name = tower ? `the vision tower's ${own}` : neuron === undefined ? own : `neuron ${neuron} of ${own}`;
  if (factor !== null) return `${name} scaled by ${factor}`;
  const input = requireLoaded().info.model.traits.reads_text ? "sentence" : "image";
  if (mode === "mean") return `${name} set to its mean over built-in neutral ${input}s`;
  if (mode === "resample") return `${name} resampled from a neutral ${input}, in this recording only,`;
  return `${name} ${unit.kind === "layer" && !block ? "skipped (it adds zero)" : "set to zero"}`;
}

let abandon: (() => void) | null = null;

/** Returns whether a mean or a sample was awaited. The server finishes it, and the page leaves it unused. */
export function stopReplacing(): boolean {
  abandon?.();
  return abandon !== null;
}

/** It takes a pass for each neutral input, so the page is busy meanwhile. */
async function fetchReplacements(body: AblationRequest) {
  const stopped = new Promise<never>((_, reject) => {
    abandon = () => reject(new Refusal("Stopped. The run has no new edit."));
  });
  setState({ busy: { recording: newId(), label: body.mode === "mean" ? "Averaging" : "Sampling", maxTokens: 0 } });
  try {
    return await Promise.race([server().json("POST /probe/ablation", { body }), stopped]);
  } finally {
    abandon = null;
    setState({ busy: null });
  }
}

/** A mean or a sample comes from the server. A sample is of the tokens that there are, so it is tied to them. */
async function replaced(
  spec: EditSpec,
  mode: AblationRequest["mode"],
): Promise<Pick<PageEdit, "spec" | "replacements">> {
  requireIdle();
  const recording = requireRun().shown;
  await restore(recording);
  const body: AblationRequest = { recording, edit: spec, mode };
  const found = await fetchReplacements(body);
  if (requireRun().shown !== recording) throw new Refusal("Another run is on show now, so the edit was not made.");
  const replacements = found.map((each) => ({ ...each, made_by: body }));
  const listed = replacements.map(({ positions }) => positions);
  const tokens = listed.every((positions) => Array.isArray(positions)) ? [...new Set(listed.flat())] : null;
  return { spec: { ...spec, positions: tokens }, replacements };
}

export async function addEdit(change: Change): Promise<string> {
  const [{ token, mode, tower }, own] = [change, specFor(change)];
  const spec = { ...own, site: tower ? TOWER + own.site : own.site, ...(token !== null && { positions: [token] }) };
  const edit = { text: textFor(change), own: false, ...(mode === "zero" ? { spec } : await replaced(spec, mode)) };
  return layEdit(edit, tower ? "at every patch" : undefined);
}

/** A unit of the model, or with --tower of its vision tower. */
function unitIn(args: Arguments, kinds: readonly Unit["kind"][]): Unit {
  if (args.flag("tower") === undefined) return args.unit(kinds);
  const { model, image } = requireLoaded().info;
  if (!model.tower.length) throw new Refusal(`${model.id} has no vision tower with sites. Leave --tower out.`);
  if (!image) throw new Refusal("The vision tower runs only on an image, and this run has none. Attach one, and run.");
  if ((args.flag("token") ?? args.flag("with")) !== undefined)
    throw args.mistake("An edit of the tower reaches every patch, and takes no --token or --with.");
  return args.unit(kinds, { layers: model.tower });
}

function neuronIn(args: Arguments, { kind, layer }: Unit): number | undefined {
  const [given, count] = [args.flag("neuron"), requireLoaded().info.model.layers[layer]?.d_expert];
  if (given === undefined) return undefined;
  if (kind !== "expert") throw args.mistake("--neuron goes with an expert.");
  if (!count) throw new Refusal(`The neurons inside layer ${layer}'s experts have no sites.`);
  return indexIn(given, "neuron", count);
}

function add(args: Arguments, unit: Unit, factor: number | null): Promise<string> {
  const given = args.flag("token");
  const token = given === undefined ? null : indexIn(given, "token", requireLoaded().info.n_positions);
  const block = unit.kind === "layer" && args.left ? args.choice("a block", ["attn", "mlp"]) : undefined;
  args.end();
  return addEdit({
    unit,
    neuron: neuronIn(args, unit),
    block,
    token,
    factor,
    mode: ablationMode(args),
    tower: args.flag("tower") !== undefined,
  });
}

export const editCommands: Command[] = [
  {
    name: "ablate",
    group,
    usage:
      "ablate head <L>.<H> | neuron <L> <i> | expert <L> <i> [--neuron N] | layer <L> [attn|mlp] | feature <N> [--index <site or id>] | word <word> [--token N] [--with zero|mean|resample] [--tower]",
    summary:
      "Set a part's output to zero, its mean or another text's value, at every token or at one, and run the same tokens again. With --tower the part is one of the vision tower's. A feature is one of the index in use. In Chat, project a word out of the stream and let the reply branch.",
    flags: { token: "value", with: "value", index: "value", tower: "switch", neuron: "value" },
    complete(typed, state) {
      if (typed.at(-1) === "--index") return indexNames(state);
      return typed.at(-1) === "--with" ? MODES : typed.length ? [] : [...KINDS, "feature", "word"];
    },
    workspace: (first) => (first === "word" ? "chat" : "explore"),
    run(args) {
      serverWithModel();
      const kind = args.peek()?.text.toLowerCase();
      if (kind !== "feature" && args.flag("index") !== undefined) throw args.mistake("--index goes with a feature.");
      if (kind !== "word" && kind !== "feature") return add(args, unitIn(args, KINDS), null);
      if ((args.flag("tower") ?? args.flag("neuron")) !== undefined)
        throw args.mistake(`A ${kind} takes no --tower or --neuron.`);
      if (args.flag("with") !== undefined)
        throw args.mistake(`A ${kind} is ${kind === "word" ? "projected out" : "set to zero"}, so it takes no --with.`);
      args.next(kind);
      return kind === "word" ? ablateWord(args) : ablateUnit(args);
    },
  },
  {
    name: "scale",
    group,
    usage:
      "scale head <L>.<H> <factor> | scale neuron <L> <i> <factor> | scale expert <L> <i> <factor> [--neuron N] [--token N] [--tower]",
    summary: "Multiply a part's output, and run the same tokens again.",
    flags: { token: "value", tower: "switch", neuron: "value" },
    complete: atFirst(KINDS.slice(0, 3)),
    run: (args) => (
      serverWithModel(),
      add(args, unitIn(args, KINDS.slice(0, 3)), numberIn(args.next("a factor"), "The factor", -1e6, 1e6))
    ),
  },
  {
    name: "edits",
    group,
    usage: "edits [clear]",
    summary: "List the edits of the run on show, or remove them all. New prompts run under them too.",
    complete: atFirst(["clear"]),
    async run(args) {
      const clear = args.left > 0 && args.choice("an action", ["clear"]);
      args.end();
      const { n_positions } = requireLoaded().info;
      if (clear) await setEdits([]);
      return (
        requireRun()
          .edits.map((edit, index) => `${index + 1}. ${describeEdit(edit, n_positions)}`)
          .join("\n") || "No edits."
      );
    },
  },
  {
    name: "undo",
    group,
    usage: "undo",
    summary: "Remove the last edit.",
    async run(args) {
      args.end();
      requireLoaded();
      const { edits } = requireRun();
      const last = edits.at(-1);
      if (!last) throw new Refusal("There is no edit to undo.");
      await setEdits(edits.slice(0, -1));
      return `Undone: ${describeEdit(last)}.`;
    },
  },
  {
    name: "branch",
    group,
    usage: "branch [N] [--max_tokens N]",
    summary: "Keep the first N tokens (by default up to the one in focus) and run on, with the edits from there.",
    flags: { max_tokens: "value" },
    async run(args) {
      serverWithModel();
      const { tokens, model } = requireLoaded().info;
      if (!model.traits.generates) throw new Refusal(`${model.id} is ${model.traits.noun}, so it can't run on.`);
      const at = args.left
        ? wholeIn(args.next("N"), "The number of tokens to keep", 1, tokens.length)
        : getState().position + 1;
      args.end();
      const moved = requireRun().edits.filter(({ own }) => !own).length;
      await branch(at, maxTokensOf(args, Math.max(FEWEST_BRANCH_TOKENS, tokens.length - at)));
      const { number, parent, edits } = requireRun();
      const { info } = requireLoaded();
      const applied = edits.map((edit) => `\nEdit: ${describeEdit(edit, info.n_positions)}.`).join("");
      const left = moved ? `\n${plural(moved, "edit")} moved here from run ${parent}.` : "";
      return `${generated(info)} This is run ${number}; \`compare ${parent}\` shows what differs.${applied}${left}`;
    },
  },
];
