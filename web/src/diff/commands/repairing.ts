/** The verbs of `diff` that mark examples, repair, try the result and export it. No agent may use any of them. */

import { newId } from "../../api/jobs";
import type { DiffResult } from "../../api/messages.generated";
import { fetchQuery } from "../../api/queries";
import { isPassing, offering, Refusal } from "../../api/source";
import { bytes, oneLine, percent, plural, printable, quote, shorten, visible } from "../../charts/text";
import { turnTo, withChat } from "../../chat/state/reducers";
import { shownPlace } from "../../chat/state/select";
import { describeEdit, requireRun } from "../../explore/state/editing";
import { type Arguments, requireLoaded, wholeIn } from "../../shell/commands/arguments";
import { fileName } from "../../shell/commands/files";
import { queriesSettled } from "../../shell/state/fetching";
import { refreshStatus } from "../../shell/state/opening";
import { requireIdle, restore } from "../../shell/state/recordings";
import { heldAs, notLoaded, requireModel, server, source } from "../../shell/state/sources";
import { getState, setState, until } from "../../shell/state/store";
import { exportQuery, repairQuery } from "../state/asking";
import { derive, requireComparison, requireHeld } from "../state/choosing";
import { withMarks, withRepair } from "../state/reducers";
import * as select from "../state/select";
import { outcomeOf, settled } from "../state/sync";
import { type Example, type Model, PURPOSES, type Question, type Repair } from "../state/types";
import { sentencesOf, textNamed } from "./comparing";
import { change, show, STOPPED, typedExample, type Verb } from "./verb";

const MOST_MARKED = 1000;
const KEPT_TEXT = { window: 48, windows: 256 };

/** Prompts in quotes; "trigger" for the worst contexts of the one on show; or else the prompt on show. */
async function examplesIn(args: Arguments): Promise<Example[]> {
  const examples: Example[] = [];
  while (args.peek()?.quoted) examples.push(typedExample(args.next("a prompt"), args));
  const trigger = !examples.length && args.left > 0 && args.choice("what to mark", ["trigger"]);
  args.end();
  if (examples.length) return examples;
  if (trigger || !requireComparison().example) await outcomeOf("scan").then(() => queriesSettled("scan/"));
  const shown = trigger ? select.contextsOf(getState())?.map(select.exampleAt) : select.exampleOf(getState());
  if (!shown) throw new Refusal("There is nothing on show to mark. Scan a text, or give a prompt in quotes.");
  return [shown].flat();
}

const marksText = (): string => {
  const { undo, keep } = requireComparison();
  return `${plural(undo.length, "example")} to undo, and ${keep.length} to keep.`;
};

const mark: Verb = async (args) => {
  const [comparison, purpose] = [requireComparison(), args.choice("a purpose", PURPOSES)];
  const examples = await examplesIn(args);
  if (comparison[purpose].length + examples.length > MOST_MARKED)
    throw new Refusal(`At most ${MOST_MARKED} examples can be marked to ${purpose}.`);
  change(comparison, (now) => withMarks(now, purpose, examples));
  return marksText();
};

const unmark: Verb = (args) => {
  const [comparison, purpose] = [requireComparison(), args.choice("a purpose", PURPOSES)];
  const [word, marks] = [args.next("an example's number, or all"), comparison[purpose]];
  args.end();
  if (!marks.length) throw new Refusal(`No example is marked to ${purpose}.`);
  const left = word === "all" ? [] : marks.toSpliced(wholeIn(word, "The example's number", 1, marks.length) - 1, 1);
  change(comparison, () => ({ [purpose]: left }));
  return marksText();
};

const keep: Verb = async (args) => {
  const name = args.text("a text");
  args.end();
  show({ keepText: await textNamed(name) });
  return `A repair leaves the model as it is on: ${getState().diff.keepText.name}.`;
};

function reportText(found: DiffResult): string {
  const cases = found.report?.cases.map(({ prompt, token, tuned, repaired, held_out }) => {
    const ending = [...oneLine([prompt])].slice(-24).join("");
    return `${held_out ? "held out" : "        "}  ${ending}  ${visible(token)} ${percent(tuned)} → ${percent(repaired)}`;
  });
  return [...(cases?.slice(0, 8) ?? []), ...sentencesOf(found)].join("\n");
}

/** `changes` put it on show. The job is started first, so that the page joins it and doesn't look for it. */
async function perform(repair: Repair, changes: () => void): Promise<string> {
  requireHeld(repair.base, repair.tuned);
  if (select.repairsUnderWay(getState()).length)
    throw offering("A repair is under way. Wait for it, or stop it.", "Stop it", "diff stop repair");
  const ending = fetchQuery(repairQuery(repair, true));
  changes();
  setState({ workspace: "diff", playing: false });
  show({ repair: repair.number, view: "repair" });
  const done = settled(await ending);
  return done ? reportText(done.found) : STOPPED;
}

function begin(title: string, base: Model | null, tuned: Model, question: Question): Promise<string> {
  const { repairs, keepText } = getState().diff;
  const window = Math.min(KEPT_TEXT.window, select.heldOf(getState(), tuned)?.model.context_length ?? Infinity);
  const corpus = { source: keepText.source, ...KEPT_TEXT, window };
  const job = { type: "diff" as const, id: newId(), model: tuned.handle, base: base?.handle, corpus, ...question };
  const number = Math.max(0, ...repairs.map((each) => each.number)) + 1;
  const repair = { number, title: shorten(title, 120), base, tuned, job, ended: false, lastExport: null };
  return perform(repair, () => show({ repairs: [...repairs, repair] }));
}

const promptsOf = (examples: Example[]) => examples.map(({ prompt }) => prompt);

const undo: Verb = (args) => {
  args.end();
  const { base, tuned, undo: unwanted, keep: wanted } = requireComparison();
  if (!unwanted.length) throw new Refusal("No example is marked to undo. Mark a trigger's contexts, or some prompts.");
  const title = `Undo ${plural(unwanted.length, "example")}${wanted.length ? `, keep ${wanted.length}` : ""}`;
  return begin(title, base, tuned, { task: "undo", prompts: promptsOf(unwanted), keep: promptsOf(wanted) });
};

/** Of the comparison's tuned model. Before any pair is chosen, of the current one. */
const correct: Verb = (args) => {
  const words = [args.next("a prompt in quotes"), args.next("the answer that it should give")];
  while (args.left) words.push(args.next("a prompt"));
  const [typed = "", prompts] = [words.pop(), words.map((text) => typedExample(text, args))];
  const spaced = /^\s/.test(typed) || args.flag("chat") !== undefined || words.every((text) => /\s$/.test(text));
  const [comparison, current] = [select.comparisonOf(getState()), heldAs(getState(), requireModel().fingerprint)];
  const tuned = comparison?.tuned ?? (current && select.modelOf(current));
  if (!tuned || !typed.trim()) throw args.mistake("Give the answer that it should give.");
  const question = {
    prompts: promptsOf(prompts),
    answer: spaced ? typed : ` ${typed}`,
    keep: promptsOf(comparison?.keep ?? []),
  };
  return begin(`Correct: ${prompts[0]?.text} → ${oneLine([typed])}`, null, tuned, { task: "correct", ...question });
};

/** The edits of the reply on show in Chat, or else of the run on show, with the tokens up to where they are judged. */
async function editsOnShow() {
  const state = getState();
  const reply = state.workspace === "chat" ? shownPlace(state)?.reply : undefined;
  if (!reply) {
    const [{ info }, run] = [requireLoaded(), requireRun()];
    return { info, title: run.edits.map((edit) => describeEdit(edit)).join("; "), position: state.position };
  }
  await restore(reply.recording);
  const { info } = (await source().view({ view: "heat", recording: reply.recording })).header;
  if (!info) throw new Refusal("The server didn't describe that reply. Try again.");
  return { info, title: reply.label, position: Math.max(reply.position ?? 0, info.prompt_length - 1) };
}

const bake: Verb = async (args) => {
  args.end();
  requireModel();
  const { info, title, position } = await editsOnShow();
  if (!info.edits.length)
    throw new Refusal("What is on show has no edits. Remove a why's culprits, or change a reply.");
  const held = select.heldOf(getState(), { handle: info.model.fingerprint });
  if (!held) throw notLoaded("That", info.model.id);
  const prompts = info.image ? [] : [info.token_ids.slice(0, position + 1)];
  return begin(`Bake in: ${printable(title)}`, null, select.modelOf(held), {
    task: "bake",
    recording: info.id,
    prompts,
  });
};

/** The one that the arguments number, or else the one on show. */
function repairIn(args?: Arguments): Repair {
  server();
  const word = args?.left ? args.next("a repair's number") : null;
  args?.end();
  const { diff } = getState();
  const found = diff.repairs.find(({ number }) => String(number) === (word ?? String(diff.repair)));
  if (!found)
    throw new Refusal(word ? `There is no repair ${word}. \`diff\` lists them.` : "Nothing has been repaired yet.");
  return found;
}

async function finished(repair: Repair): Promise<DiffResult> {
  show({ repair: repair.number, view: "repair" });
  const running = ({ diffAnswers, connection, workspace } = getState()) =>
    connection === "open" && workspace === "diff" && (diffAnswers[repair.job.id]?.state ?? "running") === "running";
  await until((state) => !running(state) || state.diff.repair !== repair.number);
  const done = settled(getState().diffAnswers[repair.job.id]);
  if (!done) throw offering(`Repair ${repair.number} hasn't finished.`, "Go on", "diff resume");
  return done.found;
}

const resume: Verb = (args) => {
  const repair = repairIn(args);
  if (select.doneOf(getState().diffAnswers[repair.job.id])) throw new Refusal(`Repair ${repair.number} has finished.`);
  return perform(repair, () => setState((state) => withRepair(state, repair.number, { ended: false })));
};

const forget: Verb = (args) => {
  const { number, ended } = repairIn(args);
  if (!ended) throw offering("That repair is under way.", "Stop it", "diff stop repair");
  const repairs = getState().diff.repairs.filter((each) => each.number !== number);
  show({ repairs, repair: repairs.at(-1)?.number ?? null });
  return `Forgot repair ${number}.`;
};

const attempt: Verb = async (args) => {
  const repair = repairIn(args);
  const { report } = await finished(repair);
  requireHeld(repair.tuned);
  requireIdle();
  const known = select.trialOf(getState(), repair);
  if (known) await server().json("POST /models/{model_id}/use", { model_id: known.handle }).then(refreshStatus);
  const { model } = known ?? (await derive(repair.tuned, repair.job.id));
  const [first] = repair.job.prompts ?? [];
  const typed = typeof first === "string" ? first : typeof first?.[0] === "object" ? first[0].content : null;
  const draft = typeof typed === "string" ? typed : (report?.cases[0]?.prompt ?? "");
  setState((state) => ({ ...turnTo(state, []), workspace: "chat" }));
  setState((state) => withChat(state, { draft: state.chat.draft || draft.replace(/^(<[^<>\s]+>)+/, "") }));
  return `Chat now talks to ${model.id}. Nothing is written until you export it.`;
};

export const defaultFolder = ({ tuned, number }: Repair, adapter: boolean): string =>
  `${fileName(tuned.name.split(" + ")[0] ?? "")}-repair-${number}${adapter ? "-adapter" : ""}`;

const write: Verb = async (args) => {
  const [repair, adapter] = [repairIn(), args.flag("adapter") !== undefined];
  const folder = args.left ? args.text("a folder") : defaultFolder(repair, adapter);
  args.end();
  await finished(repair);
  requireHeld(repair.tuned);
  if (getState().diffAnswers[repair.lastExport?.id ?? ""]?.state === "running")
    throw new Refusal("An export of this repair is under way. Wait for it.");
  const id = newId();
  const ending = fetchQuery(exportQuery(repair, id, { task: "export", repair: repair.job.id, folder, adapter }));
  setState((state) => withRepair(state, repair.number, { lastExport: { id, folder } }));
  const exported = settled(
    await ending.catch((error: unknown) => (isPassing(error) ? undefined : Promise.reject(error))),
  )?.found.exported;
  if (!exported) return STOPPED;
  const size = `${plural(exported.files.length, "file")}, ${bytes(exported.size_bytes)}`;
  return `Wrote ${quote(exported.folder)} (${size}), and verified it by loading it.`;
};

export const REPAIRING_VERBS = {
  mark,
  unmark,
  keep,
  undo,
  correct,
  bake,
  repair: async (args) => reportText(await finished(repairIn(args))),
  resume,
  forget,
  try: attempt,
  export: write,
} satisfies Record<string, Verb>;
