/** The `diff` command. Its first word says what to do. */

import { findingsOf } from "../../probe/results/result";
import { printable } from "../../charts/text";
import type { Command } from "../../shell/commands/registry";
import { heldName } from "../../shell/state/sources";
import { getState, type State } from "../../shell/state/store";
import { answerOf, comparisonOf } from "../state/select";
import { askAgain, stopDiff, STOPPABLE } from "../state/sync";
import { BUILTIN, COLOURINGS, PICTURED, PURPOSES, SIDES, VIEWS } from "../state/types";
import { COMPARING_VERBS } from "./comparing";
import { MODEL_VERBS } from "./models";
import { REPAIRING_VERBS } from "./repairing";
import { show, type Verb } from "./verb";

const VERBS: Record<string, Verb> = {
  ...MODEL_VERBS,
  ...COMPARING_VERBS,
  ...REPAIRING_VERBS,
  view(args) {
    const view = args.choice("a view", VIEWS);
    args.end();
    return (show({ view }), "");
  },
  stop(args) {
    const only = args.left ? args.choice("something to stop", STOPPABLE) : undefined;
    args.end();
    return stopDiff(only) ? "" : "That isn't running.";
  },
  retry: (args) => (args.end(), askAgain(), ""),
};

const CHAT = { chat: "switch" } as const;
const FLAGS = new Map<string, Command["flags"]>([
  ["scan", { text: "value", window: "value", windows: "value" }],
  ["at", CHAT],
  ["mark", CHAT],
  ["correct", CHAT],
  ["cell", { of: "value" }],
  ["export", { adapter: "switch" }],
]);

function choices(verb: string, typed: number, state: State): readonly string[] {
  const held = state.status?.held ?? [];
  const models = [...held.map((each) => heldName(held, each)), ...state.models.map(({ id }) => id)];
  const texts = [BUILTIN.source, ...state.corpora.map(({ kind, name }) => (kind === "sampled" ? "sampled" : name))];
  const slot = PICTURED.find((each) => each === state.diff.view);
  const result = slot && answerOf(state, slot)?.result;
  const known = new Map<string, (readonly string[])[]>([
    ["models", [models, models]],
    ...["base", "tuned", "adapter"].map((name): [string, string[][]] => [name, [models]]),
    ["scan", [texts]],
    ["keep", [texts]],
    ["colour", [COLOURINGS]],
    ["why", [SIDES]],
    ["view", [VIEWS]],
    ["stop", [STOPPABLE]],
    ["mark", [PURPOSES, ["trigger"]]],
    ["unmark", [PURPOSES, ["all"]]],
    ["quantity", [result ? findingsOf(result).map(({ name }) => name) : []]],
  ]);
  return [...new Set(known.get(verb)?.[typed])];
}

function overview(state: State): string {
  const comparison = comparisonOf(state);
  const marks = (purpose: "undo" | "keep") =>
    comparison?.[purpose].map(({ text }, index) => `${purpose} ${index + 1}  ${text}`) ?? [];
  const lines = [
    comparison ? `${comparison.tuned.name} against its base ${comparison.base.name}.` : "No two models are chosen.",
    ...PURPOSES.flatMap(marks),
    ...state.diff.repairs.map(({ number, title, tuned }) => `repair ${number}  ${title} (${tuned.name})`),
  ];
  return printable(lines.join("\n"));
}

export const diffCommand: Command = {
  name: "diff",
  group: "Diff",
  usage: [
    "diff [models <base> <tuned>",
    "base|tuned <model>",
    "adapter [<model>]",
    "swap",
    "load",
    'scan [<corpus> | --text "<text>"] [--window N] [--windows N]',
    "trigger <rank>",
    "page <N>",
    'at <window> <token> | at "<prompt>" [--chat]',
    "token <N>",
    "colour stream|blocks",
    "why base|tuned|repaired [<N>]",
    "weights | activations | locate",
    "quantity <name>",
    "cell <cell>",
    'mark undo|keep [trigger | "<prompt>"…] [--chat]',
    "unmark undo|keep <N>|all",
    "keep <corpus>",
    "undo",
    'correct "<prompt>"… "<answer>" [--chat]',
    "bake",
    "repair|resume|forget|try [<N>]",
    "export [<folder>] [--adapter]",
    "view <view>",
    "stop [<job>]",
    "retry]",
  ].join(" | "),
  summary:
    "Compare a fine-tuned model with its base, undo one habit, correct a fact or bake edits in, try the result and export it. Alone, it lists the marks and the repairs.",
  flagsFor: (first = "") => FLAGS.get(first.toLowerCase()) ?? {},
  complete: ([verb, ...rest], state) => (verb === undefined ? Object.keys(VERBS) : choices(verb, rest.length, state)),
  // `bake` reads what the other workspace has on show, and turns to Diff itself.
  workspace: (first) => (first === "bake" || first === "stop" ? null : "diff"),
  run(args) {
    if (!args.left) return overview(getState());
    return VERBS[args.choice("something that diff does", Object.keys(VERBS))]?.(args) ?? "";
  },
};
