/** Commands that change the model's activations and run it again. */

import { percent, unitName, visible } from "../picture/text";
import type { EditSpec, Unit } from "../source/messages.generated";
import { Refusal } from "../source/source";
import { detailsSettled } from "../state/details";
import { branch, describeEdit, requireRun, setEdits } from "../state/editing";
import { predictionsAt } from "../state/select";
import { serverWithModel } from "../state/sources";
import { getState } from "../state/store";
import { type Arguments, indexIn, numberIn, requireLoaded, wholeIn } from "./arguments";
import type { Command } from "./registry";
import { generated, maxTokensOf, nextTokens } from "./running";
import { ablateWord } from "./thoughts";

const group = "Edit";
const KINDS = ["head", "neuron", "expert", "layer"] as const;
const FEWEST_BRANCH_TOKENS = 20;
const complete = (typed: string[]) => (typed.length ? [] : KINDS);

function specFor({ kind, layer, index }: Unit, factor: number | null): EditSpec {
  const operation = factor === null ? { op: "zero" } : { op: "scale", tensors: { value: factor } };
  if (kind === "layer") return { site: `blocks.${layer}`, op: "skip" };
  if (kind === "expert") return { site: `blocks.${layer}.mlp.hook_router`, neurons: [index], ...operation };
  if (kind === "neuron") return { site: `blocks.${layer}.mlp.hook_post`, neurons: [index], ...operation };
  return { site: `blocks.${layer}.attn.hook_z`, heads: [index], ...operation };
}

async function add(args: Arguments, unit: Unit, factor: number | null): Promise<string> {
  const token = args.flag("token");
  const positions =
    token === undefined ? {} : { positions: [indexIn(token, "token", requireLoaded().info.n_positions)] };
  args.end();
  const what =
    factor !== null ? `scaled by ${factor}` : unit.kind === "layer" ? "skipped (it adds zero)" : "set to zero";
  const edit = { text: `${unitName(unit)} ${what}`, spec: { ...specFor(unit, factor), ...positions }, own: false };
  await detailsSettled();
  const before = predictionsAt(getState())?.[0];
  await setEdits([...requireRun().edits, edit]);
  await detailsSettled();
  const was = before ? `\nBefore: ${visible(before.token)} ${percent(before.prob)}` : "";
  return `Edit: ${describeEdit(edit)}${token === undefined ? ", at every token" : ""}.${was}\nNow: ${nextTokens(3)}`;
}

export const editCommands: Command[] = [
  {
    name: "ablate",
    group,
    usage: "ablate head <L>.<H> | neuron <L> <i> | expert <L> <i> | layer <L> | word <word> [--token N]",
    summary:
      "Set a part's output to zero, at every token or at one, and run the same tokens again. In Chat, project a word out of the stream and let the reply branch.",
    flags: { token: "value" },
    complete: (typed) => (typed.length ? [] : [...KINDS, "word"]),
    workspace: (first) => (first === "word" ? "chat" : "explore"),
    run(args) {
      serverWithModel();
      if (args.peek()?.text.toLowerCase() !== "word") return add(args, args.unit(KINDS), null);
      args.next("word");
      return ablateWord(args);
    },
  },
  {
    name: "scale",
    group,
    usage: "scale head <L>.<H> <factor> | scale neuron <L> <i> <factor> [--token N]",
    summary: "Multiply a part's output, and run the same tokens again.",
    flags: { token: "value" },
    complete: (typed) => complete(typed).slice(0, 3),
    run: (args) => (
      serverWithModel(),
      add(args, args.unit(KINDS.slice(0, 3)), numberIn(args.next("a factor"), "The factor", -1e6, 1e6))
    ),
  },
  {
    name: "edits",
    group,
    usage: "edits [clear]",
    summary: "List the edits of the run on show, or remove them all. New prompts run under them too.",
    complete: (typed) => (typed.length ? [] : ["clear"]),
    async run(args) {
      const clear = args.left > 0 && args.choice("an action", ["clear"]);
      args.end();
      requireLoaded();
      if (clear) await setEdits([]);
      return (
        requireRun()
          .edits.map((edit, index) => `${index + 1}. ${describeEdit(edit)}`)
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
      if (!last) throw new Refusal("There is no edit to undo. Make one with `ablate` or `scale`.");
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
      const { tokens } = requireLoaded().info;
      const at = args.left
        ? wholeIn(args.next("N"), "The number of tokens to keep", 1, tokens.length)
        : getState().position + 1;
      args.end();
      await branch(at, maxTokensOf(args, Math.max(FEWEST_BRANCH_TOKENS, tokens.length - at)));
      const { number, parent, edits } = requireRun();
      const applied = edits.map((edit) => `\nEdit: ${describeEdit(edit)}.`).join("");
      return `${generated(requireLoaded().info)} This is run ${number}; \`compare ${parent}\` shows what differs.${applied}`;
    },
  },
];
