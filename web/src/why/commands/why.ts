/** The command `why`, and its verbs. */

import { Refusal } from "../../api/source";
import { type Arguments, wholeIn } from "../../shell/commands/arguments";
import type { Command } from "../../shell/commands/registry";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { trackOf } from "../../shell/state/track";
import { isEditable, partName } from "../names";
import { ask, askAgain, pause, stopAsking } from "../state/asking";
import { rankedNodes } from "../state/nodes";
import { askedInView, originInView, withWhy } from "../state/select";
import type { WhyWork } from "../state/types";
import { group, ungroup } from "./grouping";
import { askedIn, back, forget, list, open, select, show, toExplore, view } from "./looking";
import { questionIn } from "./question";
import { onePartIn, requireAnswered, requireAsked, told } from "./shown";
import { putBack, remove, scale } from "./testing";

export const MOST_NODES = 200;

/** The playhead goes to where the prediction is made, so that all else on the page is of that moment too. */
async function question(args: Arguments): Promise<string> {
  const posed = await questionIn(args);
  const moveTo = (position: number) =>
    setState((state) => ({ ...trackOf(state)?.moveTo(position, true), playing: false }));
  const before = trackOf(getState())?.position ?? 0;
  moveTo(posed.ask.position ?? before);
  return told(await ask(posed).catch((error: unknown) => (moveTo(before), Promise.reject(error))));
}

function set(args: Arguments, changes: Partial<WhyWork>): string {
  args.end();
  setState((state) => withWhy(state, changes));
  return "";
}

/** The last why of this run comes back, and a run that has none is asked about. */
function turnOn(args: Arguments): Promise<string> {
  args.end();
  const state = getState();
  const own = state.why.asked.filter(({ origin }) => origin === originInView(state));
  const last = own.find(({ number }) => number === state.why.shown) ?? own.at(-1);
  return last ? show(last) : question(args);
}

async function whyOf(args: Arguments): Promise<string> {
  const shown = requireAnswered();
  const { part } = onePartIn(args, shown);
  if (!isEditable(part))
    throw new Refusal(`${partName(part)} has no activation to explain. Choose a head or a neuron.`);
  const { number: parent, origin, edits, ask: before } = shown.asked;
  return told(await ask({ ask: { ...before, part, until: "names" }, origin, edits, parent }));
}

async function by(args: Arguments): Promise<string> {
  const kind = args.choice("a kind of part", ["neurons", "heads", "features"]);
  const dictionaries = kind === "features" ? [args.next("a dictionary's name")] : [];
  while (dictionaries.length && args.left) dictionaries.push(args.next("a dictionary's name"));
  args.end();
  serverWithModel();
  return told(await askAgain(requireAsked(), { dictionaries, proof_by: kind === "heads" ? "head" : "neuron" }));
}

async function resize(args: Arguments): Promise<string> {
  const nodes = wholeIn(args.next("a number of nodes"), "The number of nodes", 1, MOST_NODES);
  args.end();
  serverWithModel();
  const { report } = await askAgain(requireAsked(), { nodes });
  return report?.diagram ? `The graph has ${report.diagram.nodes.length} nodes, with its tokens and its answer.` : "";
}

/** An edit is made to a run, so from Chat the reply opens in Explore first. */
const inExplore = (edit: (args: Arguments) => Promise<string>) => async (args: Arguments) => {
  requireAsked();
  serverWithModel();
  if (getState().workspace === "chat") await toExplore();
  return edit(args);
};

const VERBS: Record<string, (args: Arguments) => string | Promise<string>> = {
  on: turnOn,
  off: (args) => (set(args, { on: false, node: null }), pause(), ""),
  stop: (args) => (args.end(), stopAsking() ? "" : "No why is being worked out."),
  again: async (args) => (args.end(), told(await askAgain(requireAsked(), null))),
  node: select,
  of: whyOf,
  back,
  open,
  remove: inExplore(remove),
  scale: inExplore(scale),
  restore: inExplore(putBack),
  view,
  nodes: resize,
  by,
  group,
  ungroup,
  groups: (args) => set(args, { collapsed: args.choice("a setting", ["collapse", "expand"]) === "collapse" }),
  panel: (args) => set(args, { panel: args.choice("a panel", ["why", "numbers"] as const) }),
  list,
  show: (args) => show(askedIn(args)),
  forget,
};

const verbOf = (word: string | undefined) => (word && Object.hasOwn(VERBS, word) ? VERBS[word] : undefined);

function complete([verb, ...typed]: string[], state: State): readonly string[] {
  if (verb === undefined) return Object.keys(VERBS);
  const report = state.whyAnswers[askedInView(state)?.number ?? -1]?.report;
  if (report && ["node", "of", "open", "remove"].includes(verb)) {
    const names = rankedNodes(report).map(({ part }) => partName(part).split(" "));
    return [
      ...new Set(
        names.filter(([kind]) => !typed.length || kind === typed[0]).flatMap((name) => name[typed.length] ?? []),
      ),
    ];
  }
  if (typed.length) return verb === "by" && typed[0] === "features" ? state.whyDictionaries : [];
  const choices: Record<string, string[]> = {
    view: ["model", "graph"],
    by: ["neurons", "heads", "features"],
    groups: ["collapse", "expand"],
    panel: ["why", "numbers"],
  };
  return choices[verb] ?? [];
}

export const whyCommand: Command = {
  name: "why",
  group: "Why",
  usage: [
    'why [<N> | <N>-<M> | <word> | "<text>" | #<id>] [--against <word>] [--at N]',
    "why --like <run>",
    "why on|off|stop|again|list",
    "why show|forget <number>",
    "why node <part>|off",
    "why of|open [<part>]",
    "why back",
    "why remove [<part>]",
    "why scale <factor> [<part>]",
    "why restore",
    "why view model|graph",
    "why nodes <N>",
    "why by neurons|heads|features <dictionary>…",
    'why group "<name>" [<part>…] [--name <new name>]',
    'why ungroup "<name>" [<part>…]',
    "why groups collapse|expand",
    "why panel why|numbers",
  ].join(" | "),
  summary:
    'Ask why the model predicts a token: its own choice after the token in focus (or after --at), the token at position N, several of them, or any word, perhaps against a rival. A masked language model is asked about the token in focus itself. An embedding is compared with a text, or with --like with another run. The other forms act on the why on show. A part is written as neuron 9.120@3, head 9.9@7, token@2 or group "<name>"; `why remove` alone removes the culprits.',
  flags: { against: "value", like: "value", at: "value", name: "value" },
  complete,
  workspace: (first) =>
    getState().workspace === "chat" || ["off", "list", "show", "forget"].includes(first ?? "") ? null : "explore",
  run(args) {
    const first = args.peek();
    const word = first && !first.quoted ? first.text.toLowerCase() : undefined;
    // "why of --at 3" can only be about the word.
    const asks = ["at", "against", "like"].some((name) => args.flag(name) !== undefined);
    const verb = asks && args.left === 1 ? undefined : verbOf(word);
    if (verb && asks) throw args.mistake("--at, --against and --like go with a question.");
    if (args.flag("name") !== undefined && verb !== group) throw args.mistake("--name goes with `why group`.");
    if (!verb) return question(args);
    args.next("a verb");
    return verb(args);
  },
};
