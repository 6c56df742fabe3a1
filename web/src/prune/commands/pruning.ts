/** The `prune` command. Its first word says what to do. */

import { SCORE_NAMES } from "../picture/damage";
import { act, actAsAgent, openBench } from "../state/acting";
import { layersText } from "../state/reducer";
import { benchOf, distilledBy, isDistilling, keptLayers, planSpec, planText } from "../state/select";
import { type Action, type AgentAction, type Input, METRICS } from "../state/types";
import { retry, STOPS } from "../state/needs";
import { type Actor, getState, type State } from "../../shell/state/store";
import { indexIn } from "../../shell/commands/arguments";
import { Refusal } from "../../api/source";
import { requireModel } from "../../shell/state/sources";
import { continuesText } from "../../shell/state/traits";
import { CORPUS_VERBS } from "./corpora";
import { DOCUMENTS, type Verb, WORK } from "./pruneWork";
import type { Command } from "../../shell/commands/registry";

export const INPUT_OF: Record<Actor, Input> = {
  click: "mouse",
  touch: "touch",
  key: "keyboard",
  hand: "hand",
  terminal: "terminal",
  script: "script",
  tour: "script",
  agent: "agent",
};

const sentence = (text: string): string => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

/** A verb that is one action of the reducer. It answers with the log's own words. */
const acting =
  (read: (...given: Parameters<Verb>) => Action): Verb =>
  (args, bench, input) => {
    const action = read(args, bench, input);
    args.end();
    const after = input === "agent" ? actAsAgent(action as AgentAction) : act(action, input);
    if (action.type === "select") return action.layer === null ? "" : `Selected layer ${action.layer}.`;
    return after === bench ? "Nothing changed." : sentence(after.log.at(-1)?.text ?? "");
  };

const plain = (type: "cancel" | "accept" | "dismiss" | "undo" | "redo"): Verb => acting(() => ({ type }));

/** A layer that can't be dropped goes back, so that no hand is left holding it. */
const drop: Verb = (args, bench, input) => {
  args.end();
  try {
    return acting(() => ({ type: "drop" }))(args, bench, input);
  } catch (error) {
    act({ type: "cancel" }, input);
    throw error;
  }
};

const VERBS: Record<string, Verb> = {
  select: acting((args, { subject }) => {
    const word = args.next("the layer's number, or off");
    return { type: "select", layer: word === "off" ? null : indexIn(word, "layer", subject.layers) };
  }),
  hold: acting((args, { subject }) => ({ type: "hold", layer: args.index("layer", subject.layers) })),
  drop,
  cancel: plain("cancel"),
  restore: acting((args, { subject }) => {
    const word = args.next("the layer's number, or all");
    return word === "all" ? { type: "reset" } : { type: "restore", layer: indexIn(word, "layer", subject.layers) };
  }),
  undo: plain("undo"),
  redo: plain("redo"),
  propose: acting((args, { subject }) => {
    const words = args.text("layers, such as 3,4").split(/[\s,]+/);
    const layers = words.map((word) => indexIn(word, "layer", subject.layers));
    return { type: "propose", layers, reason: args.flag("reason") ?? "" };
  }),
  accept: plain("accept"),
  dismiss: plain("dismiss"),
  heal: acting((args) => {
    const on = args.choice("a setting", ["on", "off"]) === "on";
    if (on && !continuesText(requireModel())) throw new Refusal("Only a model that continues plain text is healed.");
    return { type: "heal", on };
  }),
  drawer: acting((args) => ({
    type: args.choice("a setting", ["open", "close"]) === "open" ? "open_export" : "close_export",
  })),
  log(args, { log }) {
    args.end();
    const lines = log.map(({ actor, input, text }) => `${actor.padEnd(7)}${input.padEnd(9)}${text}`);
    return lines.join("\n") || "Nothing yet.";
  },
  ...CORPUS_VERBS,
  ...WORK,
};

const FLAGS = new Map<string, Command["flags"]>([
  ["propose", { reason: "value" }],
  ["corpus", { window: "value", windows: "value", heal_windows: "value" }],
]);

function choices(verb: string, state: State): string[] {
  const bench = benchOf(state);
  const kept = bench ? keptLayers(bench).map(String) : [];
  const known: Record<string, string[]> = {
    select: [...kept, "off"],
    hold: kept,
    restore: [...(bench?.plan.drop.map(String) ?? []), "all"],
    heal: ["on", "off"],
    distill: ["off"],
    pairs: [...METRICS],
    drawer: ["open", "close"],
    score: Object.values(SCORE_NAMES).map(({ word }) => word),
    corpus: state.corpora.map(({ kind, name }) => (kind === "sampled" ? "sampled" : name)),
    forget: state.corpora.filter(({ kind }) => kind === "upload").map(({ name }) => name),
    stop: Object.keys(STOPS),
    open: ["explore", "chat", "off"],
    copy: Object.keys(DOCUMENTS),
    download: Object.keys(DOCUMENTS),
  };
  return Object.hasOwn(known, verb) ? (known[verb] ?? []) : [];
}

export const pruneCommands: Command[] = [
  {
    name: "prune",
    group: "Prune",
    usage:
      "prune [select <L>|off | hold <L> | restore <L>|all | drop | cancel | undo | redo | propose <L,L> | suggest <N> | accept | dismiss | score [influence|angle|damage] | corpus [<name>] | forget <name> | heal on|off | distill [<tokens>|off] | measure | evaluate | pairs [<metric>] | stop search|evaluation|pairs|distillation|export|damage | retry | open explore|chat|off | drawer open|close | copy|download plan|command|python | export [<folder>] | log]",
    summary:
      "Lift layers out of the model, measure what that breaks, and export what is left. Alone, it shows the plan.",
    flagsFor: (first = "") => FLAGS.get(first.toLowerCase()) ?? {},
    complete: ([verb, ...rest], state) =>
      verb === undefined ? [...Object.keys(VERBS), "retry"] : rest.length ? [] : choices(verb, state),
    forAgents: ([verb = ""]) => ["propose", "dismiss", "drawer"].includes(verb),
    workspace: (first) => (first === "open" ? null : "prune"),
    async run(args, actor) {
      const verb = args.left ? args.choice("something that prune does", [...Object.keys(VERBS), "retry"]) : null;
      if (verb === "retry") return (args.end(), retry(), "");
      const bench = await openBench();
      if (verb) return VERBS[verb]?.(args, bench, INPUT_OF[actor]) ?? "";
      const { plan, corpus, subject, proposal } = bench;
      const distilled = distilledBy(bench) !== null && !isDistilling(getState(), bench);
      return [
        plan.drop.length ? `${subject.id} ${planText(planSpec(plan, corpus), distilled)}.` : "No layer is removed.",
        ...(proposal ? [`Proposed: ${layersText(proposal.layers)}.`] : []),
      ].join("\n");
    },
  },
];
