/** Commands that look at one word of the lens, and change it. */

import { quote, visible } from "../../charts/text";
import { storyOf, storyLines } from "../picture/wordStory";
import { chance, fittedOn, strongestOf } from "../../charts/words";
import { Refusal } from "../../api/source";
import { traceSettled } from "../state/listening";
import { withChat } from "../state/reducers";
import * as select from "../state/select";
import { type Change, rethink } from "../state/speaking";
import type { Picked } from "../state/types";
import { restore } from "../../shell/state/recordings";
import { server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { type Arguments, numberIn } from "../../shell/commands/arguments";
import { steerWithUnit } from "../../features/commands/features";
import { indexNames } from "../../features/commands/indexes";
import { changeReply } from "../../explore/commands/intervening";
import type { Command } from "../../shell/commands/registry";
import { requireTrack } from "../../shell/commands/timeline";

const group = "Thought";
const flags = { token: "value" } as const;
export const DEFAULT_STRENGTH = 0.05;
const MOST_STRENGTH = 100;

/** Typed text stays as it is. */
export const typedWord = (text: string): string =>
  /^[\p{L}\p{N}]+$/u.test(text) && !["off", "feature"].includes(text) ? text : quote(text);

/** The argument that means exactly this token: its text, unless that could mean another. */
export function wordArgument({ id, text }: Picked): string {
  const same = knownWords(getState()).filter((word) => word.text === text.trim());
  return same.length && same.every((word) => word.id === id) && text.trim() ? typedWord(text.trim()) : `#${id}`;
}

const knownWords = (state: State): Picked[] => [
  ...(state.chat.word ? [state.chat.word] : []),
  ...select.listedWords(state),
];

/** A word that the lens has listed is that very token. For any other, `id` is null and the server finds one. */
function readWord(args: Arguments, what: string): { id: number | null; text: string } {
  const quoted = args.peek()?.quoted;
  const text = args.next(what).trim();
  if (!text || text.length > 100) throw args.mistake(`Give ${what}, of 1 to 100 characters.`);
  const id = !quoted && /^#\d{1,9}$/.test(text) ? Number(text.slice(1)) : null;
  return knownWords(getState()).find((word) => (id === null ? word.text === text : word.id === id)) ?? { id, text };
}

const change = (args: Arguments, what: Omit<Change, "position">, label: string): Promise<string> =>
  changeReply(args, label, (position) => rethink({ ...what, position }, label));

export function ablateWord(args: Arguments): Promise<string> {
  const { id, text } = readWord(args, "a word");
  return change(args, { action: "ablate", word: id ?? text }, `ablate ${text}`);
}

async function lookUp(word: { id: number | null; text: string }): Promise<Picked> {
  const state = getState();
  const listed = knownWords(state).find(({ id }) => id === word.id);
  if (listed) return listed;
  const [{ reply }, [lens]] = [select.requireChat(state), select.shownLenses(state)];
  if (!lens || !select.readable(state))
    throw new Refusal(
      `The lens never listed "${word.text}" in this turn, and to measure another word it needs the model.`,
    );
  await restore(reply.recording);
  const trace = await server().trace(reply.recording, lens.id, word.id ?? word.text);
  const picked = { id: trace.id, text: trace.text.trim() };
  const heard = select.heardOf(state, lens);
  const key = heard?.complete ? select.traceKey(withChat(state, { word: picked }), heard) : "";
  setState((now) => ({
    ...withChat(now, { word: picked }),
    traces: { ...now.traces, [lens.id]: { key, trace, problem: null } },
  }));
  return picked;
}

function report(state: State, word: Picked): string {
  const heard = select.heardOf(state, select.shownLenses(state)[0]);
  if (!heard) return "";
  const story = storyOf(heard, word, select.traceOf(state, heard), select.playheadOf(state));
  const lines = storyLines(story, heard, select.shownIsWithheld(state));
  return [`${word.text} (token #${word.id})`, ...lines.map(({ name, text }) => `${name}: ${text}`)].join("\n");
}

function ledger(state: State): string {
  const { position, tokenAt } = requireTrack();
  const tables = select.shownLenses(state).flatMap((lens) => {
    const heard = select.heardOf(state, lens);
    const column = heard && select.columnAt(heard.columns, position);
    if (!column) return [];
    const rows = heard.lens.layers.map((layer, rail) => {
      const words = strongestOf(column.words[rail] ?? [], state.chat.damping);
      return `L${layer}  ${words.map((word) => `${word.text.trim()}${word.echo ? "*" : ""} ${chance(word.prob)}`).join(", ")}`;
    });
    return [`${heard.lens.title}, ${fittedOn(heard.lens)}`, ...rows.reverse()];
  });
  return [`Token ${position} (${visible(tokenAt(position))}). Raw probabilities; * marks an echo.`, ...tables].join(
    "\n",
  );
}

const completeWords = (most: number) => (typed: string[], state: State) =>
  typed.length < most ? select.listedWords(state).map(({ text }) => typedWord(text)) : [];

export const thoughtCommands: Command[] = [
  {
    name: "word",
    group,
    usage: "word <word> | word #<token id> | word off",
    summary: "Pick a word, listed or not: its trace, its peak, when it was first seen, and when it was said.",
    complete: completeWords(1),
    async run(args) {
      if (args.peek()?.text === "off" && !args.peek()?.quoted) {
        args.next("off");
        args.end();
        setState((state) => withChat(state, { word: null, view: "cloud" }));
        return "";
      }
      requireTrack();
      const asked = readWord(args, "a word");
      args.end();
      const word = await lookUp(asked);
      setState((state) => withChat(state, { word }));
      await traceSettled();
      return getState().chat.word?.id === word.id ? report(getState(), word) : "";
    },
  },
  {
    name: "ledger",
    group,
    usage: "ledger",
    summary: "Print each layer's strongest words at the playhead, with their probabilities.",
    unlogged: true,
    run: (args) => (args.end(), ledger(getState())),
  },
  {
    name: "steer",
    group,
    usage: "steer <word> [<strength>] | steer feature <N> [<strength>] [--index <site or id>] [--token N]",
    summary: `Add a word's direction from the playhead on, and let the reply branch. The strength is in median residual norms: ${DEFAULT_STRENGTH} unless given, and negative to steer away. A feature or neuron of the index in use is raised by so many of its robust maxima: 1 unless given.`,
    flags: { ...flags, index: "value" },
    complete: (typed, state) =>
      typed.at(-1) === "--index"
        ? indexNames(state)
        : typed.length
          ? []
          : [...completeWords(1)(typed, state), "feature"],
    run(args) {
      if (args.peek()?.text === "feature" && !args.peek()?.quoted) return (args.next("feature"), steerWithUnit(args));
      if (args.flag("index") !== undefined) throw args.mistake("--index goes with a feature.");
      const { id, text } = readWord(args, "a word");
      const strength = args.left
        ? numberIn(args.next("a strength"), "The strength", -MOST_STRENGTH, MOST_STRENGTH)
        : DEFAULT_STRENGTH;
      const label = `steer ${strength < 0 ? "away from" : "towards"} ${text} by ${Math.abs(strength)}`;
      return change(args, { action: "steer", word: id ?? text, strength }, label);
    },
  },
  {
    name: "swap",
    group,
    usage: "swap <word> <other word> [--token N]",
    summary: "Exchange two words' coordinates from the playhead on, and let the reply branch.",
    flags,
    complete: completeWords(2),
    run(args) {
      const [from, to] = [readWord(args, "a word"), readWord(args, "the word to swap it with")];
      const words = { word: from.id ?? from.text, to: to.id ?? to.text };
      if (words.word === words.to) throw new Refusal("Give two different words to swap.");
      return change(args, { action: "swap", ...words }, `swap ${from.text} ⇄ ${to.text}`);
    },
  },
];
