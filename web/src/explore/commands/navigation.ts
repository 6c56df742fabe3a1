/** Commands that move the camera and choose what to look at. */

import { number, sameUnit, signed, unitName, visible } from "../../charts/text";
import type { Inspection, Unit } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { detailsSettled } from "../state/details";
import { withFeatures } from "../../features/state/select";
import { fly, viewOf } from "../state/reducers";
import { inHead } from "../state/select";
import { getState, setState } from "../../shell/state/store";
import type { Level, View } from "../state/types";
import { atFirst, indexIn, requireLoaded } from "../../shell/commands/arguments";
import type { Command } from "../../shell/commands/registry";
import { partNamed } from "../../why/names";
import { shownWhy } from "../../why/state/select";
import { looksOnlyBack } from "../../shell/state/traits";

const group = "Look";
const LEVELS: Record<string, Level> = { macro: 1, meso: 2, micro: 3, "1": 1, "2": 2, "3": 3 };
const KINDS = ["layer", "head", "neuron", "expert", "edge"] as const;

/** The Features view covers the scene, so it makes way. */
function go(changes: Partial<View>): string {
  setState((state) => ({ ...fly(state, changes), ...withFeatures(state, { open: false }) }));
  return "";
}

/** The part of a circuit that is selected, which zooming in then leads to. */
function selectedNode(): Unit | null {
  const state = getState();
  const { kind, layer = null, index = null } = (shownWhy(state) && partNamed(state.why.node ?? "")) ?? {};
  if (layer === null) return null;
  const unit = (kind === "head" || kind === "neuron" || kind === "expert") && index !== null;
  return unit ? { kind, layer, index, key: 0 } : { kind: "layer", layer, index: 0, key: 0 };
}

function report({ unit, position, quantity, value, z_score, connections }: Inspection): string {
  const { tokens } = requireLoaded().info;
  const lines = [
    `${unitName(unit)} at token ${position} (${visible(tokens[position])}): ${quantity} ${number(value, 6)}, z ${signed(z_score, 3)}`,
  ];
  if (connections?.promoted.length)
    lines.push(
      `Promotes ${connections.promoted
        .slice(0, 5)
        .map(({ token }) => visible(token))
        .join(" ")}`,
    );
  return lines.join("\n");
}

export const navigationCommands: Command[] = [
  {
    name: "goto",
    group,
    usage: "goto layer <L> [attn|mlp] | goto head <L>.<H> | goto neuron <L> <i>",
    summary: "Open a layer, or go to one head or neuron.",
    unlogged: true,
    complete: (typed) =>
      typed.length === 0 ? KINDS.slice(0, 4) : typed[0] === "layer" && typed.length === 2 ? ["attn", "mlp"] : [],
    run(args) {
      const unit = args.unit(KINDS);
      const block = unit.kind === "layer" && args.left ? { block: args.choice("a block", ["attn", "mlp"]) } : {};
      args.end();
      if (unit.kind !== "layer") setState({ selection: unit });
      const hasSources = unit.kind === "head" && !requireLoaded().info.model.layers[unit.layer]?.no_attention;
      return go({ ...viewOf(unit), ...block, ...(hasSources && { level: 3 }) });
    },
  },
  {
    name: "zoom",
    group,
    usage: "zoom <macro|meso|micro> [<L>]",
    summary: "Show the whole model, one layer, or the neurons or head of one block. 1, 2 and 3 do too.",
    unlogged: true,
    complete: atFirst(["macro", "meso", "micro"]),
    run(args) {
      const { info } = requireLoaded();
      const level = LEVELS[args.choice("a level", Object.keys(LEVELS))] ?? 1;
      const layer = args.left ? args.index("layer", info.model.n_layers) : null;
      args.end();
      const { view } = getState();
      const selection = (view.level === 1 && selectedNode()) || getState().selection;
      const guide = selection && (view.level === 1 || selection.layer === view.layer) ? viewOf(selection) : {};
      const at =
        layer === null ? { ...view, ...guide, block: guide.block ?? view.block } : { layer, block: null, head: 0 };
      const { no_attention, no_neurons } = info.model.layers[at.layer] ?? {};
      if (level === 3 && no_attention && no_neurons)
        throw new Refusal(`Layer ${at.layer} has no detail to show. ${no_attention} ${no_neurons}`);
      const block = no_attention ? "mlp" : no_neurons ? "attn" : (at.block ?? "mlp");
      return go({ ...at, level, block: level === 3 ? block : null, cut: null });
    },
  },
  {
    name: "focus",
    group,
    usage: "focus",
    summary: "Bring the selection into view; with none, frame the present view again.",
    unlogged: true,
    run(args) {
      args.end();
      requireLoaded();
      const { selection } = getState();
      return go(selection ? viewOf(selection) : {});
    },
  },
  {
    name: "inspect",
    group,
    usage: "inspect layer <L> | head <L>.<H> | neuron <L> <i> | expert <L> <i> | edge <L>.<H> <key token> [--token N]",
    summary: "Open the inspector on a part, at the token in focus. An edge is one head's attention to one token.",
    flags: { token: "value" },
    complete: atFirst(KINDS),
    async run(args) {
      const { info } = requireLoaded();
      const unit = args.unit(KINDS);
      const before = getState();
      const position = indexIn(args.flag("token") ?? String(before.position), "token", info.n_positions);
      args.end();
      if (unit.kind === "edge" && unit.key > position && looksOnlyBack(info.model))
        throw new Refusal(`Token ${position} can't attend to the later token ${unit.key}. Give --token.`);
      const follows = inHead(unit) && unit.layer === before.view.layer;
      setState({
        selection: unit,
        position,
        playing: false,
        view: follows ? { ...before.view, head: unit.index } : before.view,
      });
      await detailsSettled();
      const { details, detailProblems } = getState();
      const found = details.inspection;
      if (found?.position !== position || !sameUnit(found.unit, unit))
        throw new Refusal(detailProblems.inspection ?? "The inspector's data didn't arrive. Try again.");
      setState(({ readings }) => ({ readings: [...readings.slice(-500), { recording: info.id, unit, position }] }));
      return report(found);
    },
  },
  {
    name: "deselect",
    group,
    usage: "deselect",
    summary: "Close the inspector.",
    unlogged: true,
    run(args) {
      args.end();
      setState({ selection: null });
      return "";
    },
  },
  {
    name: "highlight",
    group,
    usage: "highlight layer <L> | head <L>.<H> | neuron <L> <i> | highlight off",
    summary: "Mark a part at every level, or unmark it if it is marked.",
    complete: atFirst([...KINDS.slice(0, 4), "off"]),
    run(args) {
      const unit = args.peek()?.text === "off" ? (args.next("off"), null) : args.unit(KINDS.slice(0, 4));
      args.end();
      const { highlights } = getState();
      const others = unit ? highlights.filter((other) => !sameUnit(other, unit)) : [];
      const next = unit && others.length === highlights.length ? [...others, unit] : others;
      setState({ highlights: next });
      return next.length ? `Highlighted: ${next.map(unitName).join(", ")}.` : "Nothing is highlighted.";
    },
  },
  {
    name: "cut",
    group,
    usage: "cut coronal <L> | cut off",
    summary: "Cut the model after layer L, and show the stream there as tokens × dimensions.",
    unlogged: true,
    complete: atFirst(["coronal", "off"]),
    run(args) {
      const { info } = requireLoaded();
      const cut =
        args.choice("a kind of cut", ["coronal", "off"]) === "off" ? null : args.index("layer", info.model.n_layers);
      args.end();
      return go({ level: 1, block: null, cut, head: 0, layer: cut ?? getState().view.layer });
    },
  },
];
