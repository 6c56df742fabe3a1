/** The verbs of `diff` that scan a text, compare on one prompt, and look at what moved. */

import type { DiffResult, ScanSummary } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { number, plural, printable, visible } from "../../charts/text";
import { addRun, showing } from "../../explore/state/recordings";
import { toScene } from "../../features/state/select";
import { readCell } from "../../probe/commands/results";
import { addressOf, reading } from "../../probe/results/cells";
import { findingsOf } from "../../probe/results/result";
import { viewed } from "../../probe/results/view";
import { look } from "../../probe/state/types";
import { corpusNamed } from "../../prune/commands/corpora";
import { type Arguments, indexIn, wholeIn } from "../../shell/commands/arguments";
import { queriesSettled } from "../../shell/state/fetching";
import { newId, perform } from "../../shell/state/recordings";
import { server } from "../../shell/state/sources";
import { getState } from "../../shell/state/store";
import { told } from "../../why/commands/shown";
import { ask } from "../../why/state/asking";
import { requireComparison, requireHeld } from "../state/choosing";
import { withText } from "../state/reducers";
import * as select from "../state/select";
import { askAgain, fellShort, outcomeOf } from "../state/sync";
import { BUILTIN, COLOURINGS, type Done, PICTURED, type Pictured, SIDES, type Slot } from "../state/types";
import { chance, contrast } from "../wording";
import { change, show, STOPPED, typedExample, type Verb } from "./verb";

const MOST_TYPED = 20_000;

export const textNamed = async (name: string): Promise<typeof BUILTIN> => {
  const { source, name: title } = name === BUILTIN.source ? BUILTIN : await corpusNamed(name);
  return { source, name: title };
};

export const sentencesOf = ({ sentences, data }: DiffResult): string[] =>
  [...new Set([...sentences, ...(data?.description.notices.map(({ text }) => text) ?? [])])].map(printable);

/** It refuses if the answer isn't kept and its models aren't there to give it. */
async function answered(slot: Slot): Promise<Done | null> {
  const { base, tuned } = requireComparison();
  askAgain((progress, name) => name === slot && fellShort(progress));
  const done = await outcomeOf(slot);
  if (!done && !select.progressOf(getState(), slot)) requireHeld(base, tuned);
  return done;
}

async function requireScan(): Promise<[id: string, scan: ScanSummary]> {
  show({ view: "scan" });
  const done = await answered("scan");
  if (!done?.found.scan) throw new Refusal("The scan was stopped before it had a result.");
  await queriesSettled("scan/");
  return [done.id, done.found.scan];
}

const scan: Verb = async (args) => {
  const comparison = requireComparison();
  const [name, typed] = [args.left ? args.text("a text") : null, args.flag("text")];
  args.end();
  if (typed !== undefined && (name !== null || !typed.trim() || typed.length > MOST_TYPED))
    throw args.mistake(`--text takes up to ${MOST_TYPED} characters, in place of a file. Upload a longer text.`);
  const size = (flag: "window" | "windows", least: number, most: number) =>
    wholeIn(args.flag(flag) ?? String(comparison.text[flag]), `--${flag}`, least, most);
  const sizes = { window: size("window", 2, 32_768), windows: size("windows", 1, 4096) };
  const named = name !== null ? await textNamed(name) : typed !== undefined && { ...BUILTIN, name: "Your text" };
  const text = { ...comparison.text, ...(named && { ...named, typed: typed ?? null }), ...sizes };
  if (named || JSON.stringify(text) !== JSON.stringify(comparison.text)) {
    requireHeld(comparison.base, comparison.tuned);
    change(comparison, (now) => withText(now, text));
    // Its file may have changed since.
    askAgain((progress, slot) => ["scan", "activations"].includes(slot) && progress?.state !== "running");
  }
  show({ view: "scan" });
  const found = (await answered("scan"))?.found;
  const rows = found?.scan?.triggers.slice(0, 8).map(({ token, count, mean_kl, contexts: [worst] }, rank) => {
    const said = worst ? contrast(worst) : "";
    return `${rank + 1}  ${visible(token)} ×${count}, KL ${number(mean_kl, 3)}: ${said}`;
  });
  return found ? [...sentencesOf(found), ...(rows ?? [])].join("\n") : STOPPED;
};

async function comparedText(): Promise<string> {
  const compared = (await answered("at"))?.found.compared;
  if (!compared) return STOPPED;
  const lines = [`KL ${number(compared.last_kl, 3)} nats after ${plural(compared.ids.length, "token")}.`];
  for (const side of SIDES) {
    const reply = (await outcomeOf(side))?.found.reply;
    const first = side === "repaired" ? undefined : compared[side][0];
    if (reply) lines.push(`${side.padEnd(9)}${first ? `${chance(first)}  ` : ""}${JSON.stringify(reply.text)}`);
  }
  return printable(lines.join("\n"));
}

const trigger: Verb = async (args) => {
  const word = args.next("a trigger's rank");
  args.end();
  const [, { triggers }] = await requireScan();
  if (!triggers.length) throw new Refusal("The two models agree on this text, so it has no triggers.");
  const chosen = triggers[wholeIn(word, "A trigger's rank", 1, triggers.length) - 1];
  change(requireComparison(), () => ({ trigger: chosen?.id ?? null, example: null, page: null, position: null }));
  await queriesSettled("scan/");
  return comparedText();
};

const page: Verb = async (args) => {
  const word = args.next("a page's number");
  args.end();
  const [, { n_windows, windows_a_page }] = await requireScan();
  const chosen = wholeIn(word, "The page", 1, Math.ceil(n_windows / windows_a_page)) - 1;
  change(requireComparison(), () => ({ page: chosen }));
  return "";
};

async function placeIn(args: Arguments) {
  const words = [args.next("a prompt in quotes, or a window's number"), args.next("a token's number in that window")];
  args.end();
  const [key, { n_windows, windows_a_page }] = await requireScan();
  const window = indexIn(words[0] ?? "", "window", n_windows);
  const windows = await server().json("GET /diff/{key}/windows", { key, page: Math.floor(window / windows_a_page) });
  const { ids = [], tokens = [] } = windows.find(({ number }) => number === window) ?? {};
  const stop = indexIn(words[1] ?? "", "token", ids.length) + 1;
  return select.exampleAt({ window, ids: ids.slice(0, stop), tokens: tokens.slice(0, stop) });
}

const at: Verb = async (args) => {
  const comparison = requireComparison();
  requireHeld(comparison.base, comparison.tuned);
  const placed = !args.peek()?.quoted && /^\d+$/.test(args.peek()?.text ?? "");
  const example = placed ? await placeIn(args) : typedExample(args.text("a prompt"), args);
  args.end();
  change(comparison, ({ page }) => ({ example, position: null, page: placed ? null : page }));
  show({ view: "scan" });
  return comparedText();
};

async function requireCompared() {
  show({ view: "scan" });
  if (!requireComparison().example) await requireScan();
  const compared = (await answered("at"))?.found.compared;
  if (!compared) throw new Refusal("No prompt is being compared. Click a token of the scan, or type a prompt.");
  return compared;
}

const token: Verb = async (args) => {
  const word = args.next("a token's number");
  args.end();
  const { ids, first } = await requireCompared();
  const position = wholeIn(word, "The token's number", first, ids.length - 1);
  change(requireComparison(), () => ({ position }));
  return "";
};

/** That model runs the prompt in Explore, with its reply up to the token in question. */
const why: Verb = async (args) => {
  const [side, word] = [args.choice("a side", SIDES), args.left ? args.next("a token of its reply") : "0"];
  args.end();
  const [{ ids }, model] = [await requireCompared(), select.sideOf(getState(), side)];
  if (!model) throw new Refusal("No repaired model is held. `diff try` holds one.");
  requireHeld(model);
  const said = word === "0" ? [] : ((await answered(side))?.found.reply?.ids ?? []);
  const prompt = [...ids, ...said.slice(0, word === "0" ? 0 : indexIn(word, "token of the reply", said.length))];
  const { id } = await perform(
    { type: "run", id: newId(), model: model.handle, prompt },
    "Running",
    showing("end", (state, info) => ({ ...addRun(state, info, []), ...toScene(state) })),
  );
  return told(await ask({ ask: { recording: id, position: prompt.length - 1 }, origin: id, edits: [] }));
};

const pictured =
  (view: Pictured): Verb =>
  async (args) => {
    args.end();
    const { undo } = requireComparison();
    show({ view });
    if (view === "locate" && !undo.length) return "Locate reads the examples that are marked to undo. Mark some first.";
    const done = await answered(view);
    return done ? sentencesOf(done.found).join("\n") : STOPPED;
  };

/** It turns to `quantity`, if that is given. */
async function pictureOnShow(quantity: string | undefined) {
  const slot = PICTURED.find((each) => each === getState().diff.view);
  const before = slot && (await outcomeOf(slot))?.result;
  if (!slot || !before) throw new Refusal("No picture is on show. `diff weights` shows one.");
  const known = findingsOf(before).map(({ name }) => name);
  if (quantity !== undefined && !known.includes(quantity))
    throw new Refusal(`This result has no quantity "${quantity}". It has: ${known.join(", ")}.`);
  const choose = (changes: Partial<ReturnType<typeof look.parse>>) =>
    change(requireComparison(), ({ looks }) => ({
      looks: { ...looks, [slot]: look.parse({ ...looks[slot], ...changes }) },
    }));
  choose(quantity === undefined ? {} : { quantity });
  await queriesSettled("scan/picture");
  const chosen = look.parse(requireComparison().looks[slot] ?? {});
  return { choose, chosen, sheet: viewed(select.answerOf(getState(), slot)?.result ?? before, chosen).sheet };
}

const quantity: Verb = async (args) => {
  const name = args.text("a quantity");
  args.end();
  await pictureOnShow(name);
  return "";
};

const cell: Verb = async (args) => {
  const { choose, chosen, sheet } = await pictureOnShow(args.flag("of"));
  if (!sheet) throw new Refusal("This result has no cells.");
  const found = readCell(args, sheet, chosen.cell);
  choose({ cell: addressOf(sheet, found) });
  return reading(sheet, found).join("\n");
};

const colour: Verb = (args) => {
  const colouring = args.choice("a colouring", COLOURINGS);
  args.end();
  show({ colouring, view: "scan" });
  return "";
};

export const COMPARING_VERBS = {
  scan,
  trigger,
  page,
  at,
  token,
  colour,
  why,
  weights: pictured("weights"),
  activations: pictured("activations"),
  locate: pictured("locate"),
  quantity,
  cell,
};
