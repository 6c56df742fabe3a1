/** Commands that run the model on a prompt. */

import { percent, plural, visible } from "../../charts/text";
import type { RecordingInfo, Run as RunJob } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { thinkingOptions } from "../../chat/state/reasoning";
import type { Sampling } from "../../chat/state/types";
import { detailsSettled } from "../state/details";
import { addBaseline, carriedEdits, describeEdit, requireRun, TOWER } from "../state/editing";
import { planText, previewPlan } from "../../prune/state/select";
import { addRun, showing, showRun } from "../state/recordings";
import { newId, perform, restore } from "../../shell/state/recordings";
import { updateRun } from "../state/reducers";
import { removeRun, restoreRun, runNumbered } from "../state/runs";
import { comparedRuns, MOST_NAME_CHARACTERS, predictionsAt, titleOf } from "../state/select";
import { getState, setState } from "../../shell/state/store";
import type { Run } from "../state/types";
import { type Arguments, atFirst, numberIn, requireLoaded, wholeIn } from "../../shell/commands/arguments";
import type { Command } from "../../shell/commands/registry";
import { attachments, imagesOf } from "../../shell/state/images";
import { answersInPlace, embeds, outputTitle } from "../../shell/state/traits";

const group = "Run";
export const DEFAULT_TOKENS = 40;

export const maxTokensOf = (args: Arguments, fallback: number): number =>
  wholeIn(args.flag("max_tokens") ?? String(fallback), "--max_tokens", 1, 1_000_000);

export const samplingOf = (args: Arguments, fallback: Sampling): Sampling => ({
  max_tokens: maxTokensOf(args, fallback.max_tokens),
  temperature: numberIn(args.flag("temperature") ?? String(fallback.temperature), "--temperature", 0),
  seed: wholeIn(args.flag("seed") ?? String(fallback.seed), "--seed", 0, Number.MAX_SAFE_INTEGER),
});

export function nextTokens(count = 5): string {
  const found = predictionsAt(getState()) ?? [];
  const { position, loaded } = getState();
  if (position < (loaded?.info.source_length ?? 0)) return "nothing is predicted at a token of the source";
  if (predictionsAt(getState())?.length === 0) return "none, since the logits are NaN";
  return found
    .slice(0, count)
    .map(({ token, prob }) => `${visible(token)} ${percent(prob)}`)
    .join("  ");
}

export function generated(info: RecordingInfo): string {
  const ending =
    info.stop_reason === "cancelled"
      ? ", then cancelled"
      : info.stop_reason === "stop_token"
        ? ", ending with a stop token"
        : "";
  return `${info.text}\n${info.notice ?? `${plural(info.tokens.length - info.prompt_length, "token")} generated${ending}.`}`;
}

function outcomeOf({ model, tokens, answer_position: at }: RecordingInfo): string {
  if (embeds(model)) return `An embedding of ${plural(model.vocab_size, "dimension")}.`;
  const where = answersInPlace(model) ? ` at token ${at} (${visible(tokens[at])})` : "";
  return `${model.traits.generates ? "Next" : outputTitle(model)}${where}: ${nextTokens()}`;
}

/** The attached images, if the model reads images. */
function imageFor(tiles: string | undefined): RunJob["image"] {
  if (tiles !== undefined && tiles !== "on" && tiles !== "off")
    throw new Refusal(`--tiles is on or off, not "${tiles}".`);
  return attachments(imagesOf(getState()), tiles ? tiles === "on" : null);
}

const promptOf = (args: Arguments): string => (imagesOf(getState()).length && !args.left ? "" : args.text("a prompt"));

async function start(
  text: string,
  args: Arguments,
  options: Partial<RunJob>,
): Promise<{ info: RecordingInfo; note: string }> {
  const chat = args.flag("chat") !== undefined;
  const { edits, specs, left } =
    args.flag("no_edits") === undefined ? carriedEdits() : { edits: [], specs: [], left: [] };
  const plan = previewPlan(getState());
  const lean = args.flag("lean");
  if (lean !== undefined && lean !== "on" && lean !== "off") throw new Refusal(`--lean is on or off, not "${lean}".`);
  const job = {
    type: "run" as const,
    ...options,
    id: newId(),
    prompt: chat ? [{ role: "user", content: text }] : text,
    ...((chat || options.image) && thinkingOptions(getState())),
    edits: specs,
    ...(plan && { plan }),
    ...(lean && { lean: lean === "on" }),
  };
  const label = options.max_tokens ? "Generating" : "Running";
  const info = await perform(
    job,
    label,
    showing("end", (state, first) => addRun(state, first, edits)),
  );
  await addBaseline(info.id);
  await detailsSettled();
  const carried = edits.length ? `\nWith ${plural(edits.length, "edit")} still on; see \`edits\`.` : "";
  const pruned = plan ? `\nBy the pruned model, ${planText(plan)}.` : "";
  const towered = left.every(({ spec }) => spec?.site.startsWith(TOWER));
  const why = towered
    ? "of the vision tower"
    : left.every(({ spec }) => spec)
      ? "tied to a token"
      : "made elsewhere or tied to a token";
  const without = left.length ? `\nWithout the last run's ${plural(left.length, "edit")} ${why}.` : "";
  return { info, note: pruned + carried + without };
}

const RUNS_ACTIONS = ["name", "remove", "restore"] as const;

function listRuns(): string {
  const { runs, run: current } = getState();
  const mixed = new Set(runs.map(({ model }) => model)).size > 1;
  const lines = (run: Run) => [
    `${run.number === current ? "*" : " "} ${run.number}  ${run.parent === null ? "" : `from ${run.parent}: `}${titleOf(run, 38)}${run.image?.name && run.image.wordsFrom < run.tokens.length ? `  [${run.image.name}]` : ""}${mixed ? `  (${run.model})` : ""}`,
    ...run.edits.map((edit) => `       ${describeEdit(edit)}`),
  ];
  return runs.flatMap(lines).join("\n");
}

async function compareWith(other: Run | "unedited"): Promise<string> {
  const current = requireRun();
  if (other === "unedited" && current.edits.length && !current.baseline) {
    throw new Refusal(
      "This recording came with its edits, and without the unedited run. Run its prompt again, and compare the two runs.",
    );
  }
  if (other === "unedited" && !current.baseline)
    throw new Refusal("This run has no edits to compare. Select a head or a neuron, and ablate it.");
  if (other !== "unedited" && other.number === current.number)
    throw new Refusal("That is the run on show. Choose another from `runs`.");
  if (other !== "unedited") await restore(other.shown);
  setState({ compare: other === "unedited" ? other : other.number });
  await detailsSettled();
  const { details, detailProblems } = getState();
  if (detailProblems.difference) {
    setState({ compare: null });
    throw new Refusal(detailProblems.difference);
  }
  const unmatched = details.difference?.header.aligned?.filter((match) => match === null).length;
  const what =
    other === "unedited" ? "the edited run minus the unedited one" : comparedRuns(getState()).join(" minus ");
  return `Showing ${what}.${unmatched ? ` ${plural(unmatched, "token")} without a match.` : ""} \`compare off\` ends it.`;
}

export const runCommands: Command[] = [
  {
    name: "run",
    group,
    usage: 'run "<prompt>" [--chat] [--no_edits] [--tiles on|off] [--lean on|off]',
    summary: "Run one forward pass. --chat sends the prompt through the model's chat template.",
    flags: { chat: "switch", no_edits: "switch", tiles: "value", lean: "value" },
    async run(args) {
      const text = promptOf(args);
      args.end();
      const { info, note } = await start(text, args, {
        image: imageFor(args.flag("tiles")),
      });
      return `${plural(info.n_positions, "token")}. ${outcomeOf(info)}${note}`;
    },
  },
  {
    name: "generate",
    group,
    usage:
      'generate "<prompt>" [--max_tokens N] [--temperature T] [--seed N] [--chat] [--no_edits] [--tiles on|off] [--lean on|off]',
    summary: `Continue a prompt, recording a frame for each token: ${DEFAULT_TOKENS} of them, greedily, unless told otherwise.`,
    flags: {
      max_tokens: "value",
      temperature: "value",
      seed: "value",
      chat: "switch",
      no_edits: "switch",
      tiles: "value",
      lean: "value",
    },
    async run(args) {
      const text = promptOf(args);
      args.end();
      const { info, note } = await start(text, args, {
        image: imageFor(args.flag("tiles")),
        ...samplingOf(args, { max_tokens: DEFAULT_TOKENS, temperature: 0, seed: 0 }),
      });
      return generated(info) + note;
    },
  },
  {
    name: "compare",
    group,
    usage: 'compare "<prompt A>" "<prompt B>" | compare <run> [<run>] | compare unedited | compare off',
    summary: "Show B − A for every layer, head and neuron. With one run's number, B is the run on show.",
    complete: atFirst(["unedited", "off"]),
    async run(args) {
      const quoted = args.peek()?.quoted;
      const first = args.next("two prompts in quotes, or a run's number");
      const second = quoted || args.left ? args.next("a second prompt") : null;
      args.end();
      if (quoted && second !== null) {
        if (!first || !second) throw new Refusal("Both prompts need some text.");
        await start(first, args, { image: imageFor(undefined) });
        const a = requireRun();
        await start(second, args, { image: imageFor(undefined) });
        return compareWith(a);
      }
      requireLoaded();
      if (first === "off") return (setState({ compare: null }), "");
      const other = first === "unedited" ? first : runNumbered(first);
      if (second !== null) await showRun(runNumbered(second), "end");
      return compareWith(other);
    },
  },
  {
    name: "runs",
    group,
    usage: 'runs [name <run> "<name>" | remove <run> | restore]',
    summary: "List this tab's runs and branches; name one; remove one; or put back the one removed last.",
    complete: atFirst(RUNS_ACTIONS),
    unlogged: true,
    async run(args) {
      requireLoaded();
      const action = args.left ? args.choice("an action", RUNS_ACTIONS) : null;
      const run = action === "name" || action === "remove" ? runNumbered(args.next("a run's number")) : null;
      const name = action === "name" ? args.text("a name").trim() : "";
      args.end();
      if (!run) return action ? `Run ${restoreRun().number} is back.` : listRuns();
      if (action === "remove")
        return (await removeRun(run), `Removed run ${run.number}. \`runs restore\` puts it back.`);
      if (name.length > MOST_NAME_CHARACTERS)
        throw new Refusal(`A name has at most ${MOST_NAME_CHARACTERS} characters.`);
      setState((state) => updateRun(state, run.number, { name }));
      return "";
    },
  },
  {
    name: "show",
    group,
    usage: "show <run>",
    summary: "Turn to another run or branch, by its number in `runs`.",
    async run(args) {
      const run = runNumbered(args.next("a run's number"));
      args.end();
      await showRun(run, "end");
      return "";
    },
  },
];
