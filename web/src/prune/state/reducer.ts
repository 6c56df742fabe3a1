/** The one way in which a bench changes. It is pure: the time comes in the stamp. What it refuses changes nothing. */

import { offering, Refusal } from "../../api/source";
import type { Action, AgentAction, Bench, Corpus, Plan, Stamp, Subject } from "./types";

export const MOST_REASON = 400;

export const AGENT_ACTIONS: readonly AgentAction["type"][] = ["propose", "dismiss", "open_export", "close_export"];

type Step = [change: Partial<Bench>, text: string];

export const initialBench = (subject: Subject): Bench => ({
  subject,
  plan: { drop: [], heal: false },
  past: [],
  future: [],
  selected: null,
  held: null,
  proposal: null,
  distill: null,
  exportOpen: false,
  corpus: subject.corpus,
  log: [],
});

export const ascending = (layers: readonly number[]): number[] => [...new Set(layers)].sort((a, b) => a - b);

export const layersText = (layers: readonly number[]): string =>
  `${layers.length === 1 ? "layer" : "layers"} ${layers.join(", ")}`;

/** With the other half of each that is half a block. */
export const wholeBlocks = ({ subject: { paired = [] } }: Bench, layers: readonly number[]): number[] =>
  layers.flatMap((layer) =>
    paired.includes(layer) ? [layer, layer + 1] : paired.includes(layer - 1) ? [layer - 1, layer] : [layer],
  );

function requireLayer({ subject }: Bench, layer: number): void {
  if (!Number.isInteger(layer) || layer < 0 || layer >= subject.layers)
    throw new Refusal(`There is no layer ${layer}. Choose one from 0 to ${subject.layers - 1}.`);
}

function requireRemovable(bench: Bench, layer: number): void {
  requireLayer(bench, layer);
  if (bench.plan.drop.includes(layer))
    throw offering(`Layer ${layer} is in the tray already.`, "Put it back", `prune restore ${layer}`);
  if (bench.subject.fixed.includes(layer))
    throw new Refusal(`Layer ${layer} can't be removed: this model doesn't work without it. Choose another.`);
}

/** The plan with `layers` gone as well. It refuses one that can't be carried out. */
export function without(bench: Bench, layers: readonly number[]): Plan {
  for (const layer of layers) requireRemovable(bench, layer);
  const drop = ascending([...bench.plan.drop, ...wholeBlocks(bench, layers)]);
  if (drop.length >= bench.subject.layers)
    throw new Refusal("That would remove every layer, and a model needs at least one. The plan is unchanged.");
  return { ...bench.plan, drop };
}

/** What was held or proposed must still be in the stack. */
function turnTo({ held, proposal }: Bench, plan: Plan): Partial<Bench> {
  const layers = proposal?.layers.filter((layer) => !plan.drop.includes(layer)) ?? [];
  return {
    plan,
    distill: null,
    held: held && !plan.drop.includes(held.layer) ? held : null,
    proposal: proposal && layers.length ? { ...proposal, layers } : null,
  };
}

const commit = (bench: Bench, plan: Plan): Partial<Bench> => ({
  ...turnTo(bench, plan),
  past: [...bench.past, bench.plan],
  future: [],
});

function difference(from: Plan, to: Plan): string {
  const gone = to.drop.filter((layer) => !from.drop.includes(layer));
  const back = from.drop.filter((layer) => !to.drop.includes(layer));
  return [
    gone.length && `removed ${layersText(gone)}`,
    back.length && `restored ${layersText(back)}`,
    from.heal !== to.heal && `turned healing ${to.heal ? "on" : "off"}`,
  ]
    .filter(Boolean)
    .join(", ");
}

function change(bench: Bench, plan: Plan, how = ""): Step | null {
  const text = difference(bench.plan, plan);
  return text ? [commit(bench, plan), how + text] : null;
}

function travel(bench: Bench, way: "undo" | "redo"): Step {
  const { plan, past, future } = bench;
  const to = way === "undo" ? past.at(-1) : future[0];
  if (!to) throw new Refusal(`There is nothing to ${way}.`);
  const stacks =
    way === "undo"
      ? { past: past.slice(0, -1), future: [plan, ...future] }
      : { past: [...past, plan], future: future.slice(1) };
  return [{ ...turnTo(bench, to), ...stacks }, `${way}: ${difference(plan, to)}`];
}

function propose(bench: Bench, layers: readonly number[], reason: string, { actor }: Stamp): Step {
  if (!layers.length) throw new Refusal("A proposal needs at least one layer.");
  if (reason.length > MOST_REASON) throw new Refusal(`A reason may have ${MOST_REASON} characters at most.`);
  without(bench, layers);
  const proposal = { layers: ascending(wholeBlocks(bench, layers)), reason, by: actor };
  return [{ proposal }, `proposed removing ${layersText(proposal.layers)}`];
}

const corpusChange = (before: Corpus, { source, name, window, windows, healWindows }: Corpus): string =>
  source === before.source
    ? `chose ${windows} × ${window} tokens to measure, and ${healWindows} × ${window} to heal`
    : `chose the corpus ${name}`;

/** Null where the action would change nothing. */
function step(bench: Bench, action: Action, stamp: Stamp): Step | null {
  const { plan, held, proposal, distill } = bench;
  switch (action.type) {
    case "select":
      if (action.layer !== null) requireLayer(bench, action.layer);
      if (action.layer === bench.selected) return null;
      if (held)
        throw offering(
          `Layer ${held.layer} is being held. Drop it in the tray first, or let go of it.`,
          "Let go",
          "prune cancel",
        );
      return [
        { selected: action.layer },
        action.layer === null ? "selected nothing" : `selected layer ${action.layer}`,
      ];
    case "hold":
      requireRemovable(bench, action.layer);
      return [
        { held: { layer: action.layer, input: stamp.input }, selected: action.layer },
        `picked up layer ${action.layer}`,
      ];
    case "cancel":
      return held && [{ held: null }, `put layer ${held.layer} back`];
    case "drop":
      if (!held) throw new Refusal("No layer is being held. Pick one up first.");
      return change(bench, without(bench, [held.layer]));
    case "restore":
      requireLayer(bench, action.layer);
      if (!plan.drop.includes(action.layer)) throw new Refusal(`Layer ${action.layer} is in the stack, not the tray.`);
      return change(bench, {
        ...plan,
        drop: plan.drop.filter((layer) => !wholeBlocks(bench, [action.layer]).includes(layer)),
      });
    case "reset":
      return change(bench, { ...plan, drop: [] });
    case "heal":
      return change(bench, { ...plan, heal: action.on });
    case "undo":
    case "redo":
      return travel(bench, action.type);
    case "propose":
      return propose(bench, action.layers, action.reason, stamp);
    case "dismiss":
      return proposal && [{ proposal: null }, "dismissed the proposal"];
    case "accept":
      if (!proposal) throw offering("There is no proposal.", "Search for two layers", "prune suggest 2");
      return change(
        bench,
        without(bench, proposal.layers),
        `accepted the ${proposal.by === "agent" ? "agent's " : ""}proposal: `,
      );
    case "distill":
      if (!plan.drop.length) throw new Refusal("No layer is removed yet, so there is nothing to recover.");
      if (distill?.tokens === action.tokens && !distill.stopped) return null;
      return [
        { distill: { tokens: action.tokens, stopped: false } },
        `${distill?.tokens === action.tokens ? "resumed" : "began"} distilling on ${action.tokens} tokens`,
      ];
    case "stop_distill":
      return distill?.stopped === false ? [{ distill: { ...distill, stopped: true } }, "stopped distilling"] : null;
    case "drop_distill":
      return distill && [{ distill: null }, "set the distillation aside"];
    case "open_export":
      return bench.exportOpen ? null : [{ exportOpen: true }, "opened the export drawer"];
    case "close_export":
      return bench.exportOpen ? [{ exportOpen: false }, "closed the export drawer"] : null;
    case "corpus":
      return [{ corpus: action.corpus, distill: null }, corpusChange(bench.corpus, action.corpus)];
    case "exported":
      return [{}, `exported to ${action.folder}`];
  }
}

export function reduce(bench: Bench, action: Action, { actor, input, time }: Stamp): Bench {
  if ((actor === "agent" || input === "agent") && !AGENT_ACTIONS.some((type) => type === action.type))
    throw new Refusal(
      "An agent may only stage or clear a proposal, and open or close the export drawer. The rest is for a person.",
      "NotAllowed",
    );
  const taken = step(bench, action, { actor, input, time });
  if (!taken) return bench;
  const [changed, text] = taken;
  // Of selections in a row only the last has any effect, so walking the stack doesn't fill the log.
  const again = action.type === "select" && bench.log.at(-1)?.action.type === "select";
  const entry = { action, actor, input, time, text, commits: "plan" in changed };
  const log = [...(again ? bench.log.slice(0, -1) : bench.log), entry];
  const idle = again && action.layer === selectedBefore(bench);
  return { ...bench, ...changed, log: idle ? log.slice(0, -1) : log };
}

/** The selection before the log's last entry. */
function selectedBefore({ log }: Bench): number | null {
  const found = log.slice(0, -1).findLast(({ action }) => action.type === "select" || action.type === "hold")?.action;
  return found && "layer" in found ? found.layer : null;
}

export const replay = (subject: Subject, log: readonly (Stamp & { action: Action })[]): Bench =>
  log.reduce((bench, entry) => reduce(bench, entry.action, entry), initialBench(subject));
