/** Commands for the prompts and answers that methods read. */

import { plural, quote, shorten } from "../../charts/text";
import type { PairSpec } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { EXAMPLE_NAMES, EXAMPLE_PAIRS } from "../state/examples";
import { probeSettled } from "../state/sync";
import { lastReplaced, withEditedPairs, withPair, withPairs, withPairsBack, withProbe } from "../state/reducers";
import { pairIndex, pairsOf, readsText } from "../state/select";
import { type ColumnChoice, PAIR_PARTS } from "../state/types";
import { getState, setState } from "../../shell/state/store";
import type { Arguments } from "../../shell/commands/arguments";
import { columnChoice, readPairFile, requirePairFile } from "./pairFiles";
import type { Command } from "../../shell/commands/registry";
import { embeds } from "../../shell/state/traits";

const group = "Probe";
const MOST_LISTED = 20;

function requireText(): void {
  if (readsText(getState())) return;
  const answer = embeds(getState().status?.model) ? "" : ", and name a class as the answer";
  throw new Refusal(`This model reads an image, not prompts. Attach one${answer}.`);
}

/** What is wrong with the pair in the form, and how many others have a problem. */
async function remarks(): Promise<string[]> {
  await probeSettled();
  const state = getState();
  const rows = state.aligned?.pairs === pairsOf(state) ? state.aligned.rows : [];
  const own = rows[pairIndex(state)];
  const others = rows.flatMap((row, index) => (row.problem && row !== own ? [index] : []));
  return [
    ...(own?.problem ? [own.problem] : []),
    ...(own?.notices ?? []),
    ...(others.length
      ? [`There is a problem in ${plural(others.length, "pair")}. See \`pairs show ${others[0]}\`.`]
      : []),
  ];
}

async function take(pairs: PairSpec[], index = 0): Promise<string> {
  setState((state) => withPairs(state, pairs, index));
  return [`${plural(pairs.length, "pair")}.`, ...(await remarks())].join("\n");
}

export async function loadPairs(file: Blob, name: string, chosen: ColumnChoice = {}): Promise<string> {
  requireText();
  const notices = await readPairFile(file, name, chosen);
  return [`${name}: ${plural(pairsOf(getState()).length, "pair")}.`, ...notices, ...(await remarks())].join("\n");
}

const ACTIONS: Record<string, (args: Arguments, pairs: PairSpec[]) => string | Promise<string>> = {
  example(args) {
    const name = args.choice("an example", EXAMPLE_NAMES);
    args.end();
    return take(EXAMPLE_PAIRS[name].pairs);
  },
  async load(args) {
    const word = args.left ? args.next("a file") : null;
    args.end();
    if (word === null && Object.keys(columnChoice(args)).length)
      throw args.mistake("Choose the file first, then name its columns with `pairs columns`.");
    if (word === null) return (document.querySelector<HTMLElement>("#pairs-picker")?.click(), "");
    if (!word.startsWith("data:"))
      throw new Refusal("A page can't open a path. Type `pairs load` alone to choose a file, or drop one on the page.");
    return loadPairs(await (await fetch(word)).blob(), "pairs", columnChoice(args));
  },
  columns(args) {
    const closing = args.left > 0 && args.choice("an action", ["off"]);
    args.end();
    if (closing) return (setState({ pairFile: null }), "");
    const [{ file, name, chosen, columns, roles }, changes] = [requirePairFile(), columnChoice(args)];
    if (Object.keys(changes).length) return loadPairs(file, name, { ...chosen, ...changes });
    const read = PAIR_PARTS.map((part) => `${part}: ${roles[part] || "(none)"}`);
    return [`${name} has the columns ${columns.join(", ")}.`, ...read].join("\n");
  },
  async space(args, pairs) {
    args.end();
    setState({ workspace: "probe", playing: false });
    await probeSettled();
    const { aligned } = getState();
    if (aligned?.pairs !== pairs || aligned.problem)
      throw new Refusal(aligned?.problem ?? "These pairs have not been checked against a model. Try again.");
    const count = aligned.rows.filter((row) => row.spaced).length;
    if (!count) return "No answer lacks its leading space.";
    const spaced = pairs.map((pair, index) => aligned.rows[index]?.spaced ?? pair);
    setState((state) => withEditedPairs(state, spaced));
    return [`Added the missing spaces in ${plural(count, "pair")}.`, ...(await remarks())].join("\n");
  },
  async show(args, pairs) {
    const pair = args.index("pair", pairs.length);
    args.end();
    setState((state) => withProbe(state, { pair }));
    return (await remarks()).join("\n");
  },
  add(args, pairs) {
    args.end();
    return take([...pairs, { clean: "", ...pairs[pairIndex(getState())] }], pairs.length);
  },
  remove(args, pairs) {
    const index = args.index("pair", pairs.length);
    args.end();
    if (pairs.length === 1) throw new Refusal("That is the only pair. Change it instead.");
    return take(pairs.toSpliced(index, 1), Math.max(0, index - 1));
  },
  async undo(args) {
    args.end();
    const back = lastReplaced(getState());
    if (!back) throw new Refusal("None of your own pairs have been replaced, so there is nothing to bring back.");
    setState((state) => withPairsBack(state, back));
    return [`Brought back ${plural(back.pairs.length, "pair")}.`, ...(await remarks())].join("\n");
  },
};

export const pairCommands: Command[] = [
  {
    name: "pair",
    group,
    usage:
      'pair "<clean>" ["<corrupt>" ["<answer>" ["<wrong>"]]] [--add] | pair --clean|--corrupt|--answer|--wrong "<text>"',
    summary:
      "Set the one pair that methods read, add one to the set, or change a part of the pair in the form. [[name:words]] marks a span.",
    flags: { add: "switch", ...Object.fromEntries(PAIR_PARTS.map((field) => [field, "value" as const])) },
    async run(args) {
      if (args.left && !args.peek()?.quoted) throw args.mistake("Put each prompt and answer in quotes.");
      const whole = args.left > 0;
      const given = PAIR_PARTS.flatMap((field) => {
        const text = args.left ? args.next(field) : args.flag(field);
        return text === undefined ? [] : [[field, text] as const];
      });
      args.end();
      const [pair, adding] = [Object.fromEntries(given), args.flag("add") !== undefined];
      if (!given.length || (adding && !whole)) throw args.mistake("Give a prompt.");
      if ("clean" in pair || "corrupt" in pair) requireText();
      const before = adding ? pairsOf(getState()) : [];
      if (whole) return take([...before, { clean: "", ...pair }], before.length);
      setState((state) => withPair(state, pair));
      return (await remarks()).join("\n");
    },
  },
  {
    name: "pairs",
    group,
    usage: `pairs [example ${EXAMPLE_NAMES.join("|")} | load [<data URL>] | columns [off] | space | show <N> | add | remove <N> | undo] [--clean|--corrupt|--answer|--wrong <column>] [--answers auto|text|ids]`,
    summary:
      "List the pairs, take an example, load a CSV or JSON file, name its columns, add the spaces that answers lack, show, copy or remove one, or bring back those that were replaced. They count from 0.",
    flags: Object.fromEntries([...PAIR_PARTS, "answers"].map((name) => [name, "value" as const])),
    complete: (typed) => (!typed.length ? Object.keys(ACTIONS) : typed.join() === "example" ? EXAMPLE_NAMES : []),
    run(args) {
      requireText();
      const pairs = pairsOf(getState());
      if (Object.keys(columnChoice(args)).length && !["load", "columns"].includes(args.peek()?.text ?? ""))
        throw args.mistake("Only `pairs columns` and `pairs load` take options.");
      if (args.left) return ACTIONS[args.choice("an action", Object.keys(ACTIONS))]?.(args, pairs) ?? "";
      const lines = pairs
        .slice(0, MOST_LISTED)
        .map(
          ({ clean, answer }, index) =>
            `${index}  ${shorten(JSON.stringify(clean), 70)} → ${[answer ?? ""].flat().map(quote).join(" ")}`,
        );
      return [...lines, ...(pairs.length > MOST_LISTED ? [`and ${pairs.length - MOST_LISTED} more`] : [])].join("\n");
    },
  },
];
