/** The verbs of `prune` that put the server to work, or take the plan out of the page. */

import { evidenceText, intervalText, kindText, lossText, qualityText, rightText, SCORE_NAMES } from "../picture/damage";
import { bytes, number, plural, quote } from "../../charts/text";
import { offering, Refusal } from "../../api/source";
import { toScene } from "../../features/state/select";
import { act, requireBench, withPrune } from "../state/acting";
import { defaultFolder, planJson, pythonCode, shellCommand } from "../state/documents";
import { exportModel } from "../state/exporting";
import { pairsQuestion } from "../state/pairs";
import { requireModel } from "../../shell/state/sources";
import { continuesText } from "../../shell/state/traits";
import { runPromptUnder, setPreview } from "../state/previewing";
import { layersText } from "../state/reducer";
import * as select from "../state/select";
import { type Bench, type Input, METRICS, MOST_TOKENS, SCORES } from "../state/types";
import { outcomeOf, request, type SlowWork, STOPS } from "../state/needs";
import { getState, setState, until } from "../../shell/state/store";
import { type Arguments, wholeIn } from "../../shell/commands/arguments";
import { download } from "../../shell/commands/files";

export type Verb = (args: Arguments, bench: Bench, input: Input) => string | Promise<string>;

const STOPPED = "Stopped.";

export const DOCUMENTS = {
  plan: { text: planJson, extension: "json" },
  command: { text: shellCommand, extension: "sh" },
  python: { text: pythonCode, extension: "py" },
};
export type DocumentName = keyof typeof DOCUMENTS;

function requireCut({ plan }: Bench): void {
  if (!plan.drop.length) throw new Refusal("No layer is removed yet. Carry one to the tray, or ask for a suggestion.");
}

/** Half a distillation is neither the plan nor its result. */
function requireSettled(bench: Bench): void {
  requireCut(bench);
  if (select.isDistilling(getState(), bench))
    throw offering("The distillation has not ended. Wait for it, or stop it.", "Stop it", "prune stop distillation");
}

const score: Verb = async (args, bench) => {
  const words = SCORES.map((kind) => SCORE_NAMES[kind].word);
  const word = args.left ? args.choice("a score", words) : null;
  args.end();
  const kind = SCORES.find((each) => SCORE_NAMES[each].word === word) ?? getState().prune.score;
  const question = select.scoresQuestion(bench, kind);
  setState((state) => withPrune(state, { score: kind }));
  if (kind === "damage") request(question);
  const scores = (await outcomeOf(question))?.scores;
  if (!scores) return STOPPED;
  const lowest = select.ranked(bench, scores).slice(0, 5);
  const listed = lowest.map((layer) => `${layer} (${number(scores.score[layer], 3)})`).join(", ");
  return `${SCORE_NAMES[kind].title} on ${evidenceText(scores.evidence)} is lowest at layers ${listed}.`;
};

const measure: Verb = async (args, bench) => {
  args.end();
  requireCut(bench);
  const result = await outcomeOf(select.planQuestion(bench, "measure"));
  return result?.quality ? [qualityText(result.quality), ...result.notices].join("\n") : STOPPED;
};

const evaluate: Verb = async (args, bench) => {
  args.end();
  requireSettled(bench);
  const question = select.planQuestion(bench, "evaluate");
  request(question);
  const { quality, behaviour } = (await outcomeOf(question)) ?? {};
  if (!quality || !behaviour) return STOPPED;
  return [
    qualityText(quality),
    `It runs about ${behaviour.speedup.toFixed(2)} times as fast.`,
    ...behaviour.mechanisms.map((found) => `${kindText(found)} heads: ${lossText(found)}`),
  ].join("\n");
};

const distill: Verb = async (args, bench, input) => {
  const word = args.left ? args.next("a number of tokens, or off") : String(select.budgetOf(bench));
  args.end();
  if (word === "off")
    return act({ type: "drop_distill" }, input) === bench ? "Nothing changed." : "The plan is no longer distilled.";
  if (!continuesText(requireModel())) throw new Refusal("Only a model that continues plain text is distilled.");
  const tokens = wholeIn(word, "The number of tokens", 2 * bench.corpus.window, MOST_TOKENS);
  const question = select.distillQuestion(act({ type: "distill", tokens }, input));
  const result = question && (await outcomeOf(question));
  return result?.quality ? [`Distilled. ${qualityText(result.quality)}`, ...result.notices].join("\n") : STOPPED;
};

const pairs: Verb = async (args, bench) => {
  const metric = args.left ? args.choice("a metric", METRICS) : getState().prune.metric;
  args.end();
  requireSettled(bench);
  setState((state) => withPrune(state, { metric }));
  const question = pairsQuestion(getState(), bench);
  request(question);
  const { pairs: cost, notices = [] } = (await outcomeOf(question)) ?? {};
  if (!cost) return STOPPED;
  const [whole, pruned, change] = [cost.whole, cost.pruned, cost.change].map(({ mean }) => number(mean, 3));
  return [
    `Mean ${cost.metric} of ${plural(cost.n_pairs, "pair")}: ${whole} → ${pruned}.`,
    `The change is ${change}; its 95% interval is ${intervalText(cost.change)}.`,
    ...(cost.n_right === null ? [] : [rightText(cost)]),
    ...notices,
  ].join("\n");
};

const suggest: Verb = async (args, bench, input) => {
  const most = select.mostRemovable(bench);
  if (most < 1) throw new Refusal("No more layers can go: a model needs at least one.");
  const count = wholeIn(args.next("a number of layers"), "The number of layers", 1, most);
  args.end();
  const question = select.searchQuestion(bench, count);
  const key = select.keyOf(getState(), question);
  setState((state) => withPrune(state, { search: { key, count, input } }));
  if (!(await outcomeOf(question))) return STOPPED;
  await until(({ prune }) => prune.search?.key !== key);
  const { proposal } = requireBench();
  return proposal ? `Proposed removing ${layersText(proposal.layers)}. \`prune accept\` does it.` : STOPPED;
};

const open: Verb = async (args, bench) => {
  const place = args.choice("a place", ["explore", "chat", "off"]);
  args.end();
  if (place !== "off") requireCut(bench);
  const plan = place === "off" ? null : select.planSpec(bench.plan, bench.corpus);
  const workspace = place === "off" ? getState().workspace : place;
  const shown = select.planOfRecording(getState().steps, getState().loaded?.info.id);
  if (workspace === "explore" && !select.samePlan(plan, shown)) await runPromptUnder(plan);
  setPreview(plan && { fingerprint: bench.subject.fingerprint, plan });
  setState(place === "explore" ? toScene : { workspace, playing: false });
  return `Explore and Chat now run the ${plan ? `model ${select.planText(plan)}` : "whole model"}.`;
};

const write: Verb = async (args, bench, input) => {
  const folder = args.left ? args.text("a folder") : defaultFolder(bench);
  args.end();
  requireSettled(bench);
  act({ type: "open_export" }, input);
  const outcome = await exportModel(folder, input);
  if (outcome.state === "failed") throw new Refusal(outcome.problem);
  if (outcome.state === "stopped") return STOPPED;
  const { folder: path, files, size_bytes } = outcome.exported;
  return `Wrote ${quote(path)} (${plural(files.length, "file")}, ${bytes(size_bytes)}), and verified it by loading it.`;
};

const stop: Verb = (args, _, input) => {
  const work = args.choice("something to stop", Object.keys(STOPS) as SlowWork[]);
  args.end();
  return STOPS[work](input) ? "" : "That isn't running.";
};

async function documentOf(args: Arguments, bench: Bench): Promise<{ text: string; file: string }> {
  const name = args.choice("a form of the plan", Object.keys(DOCUMENTS) as DocumentName[]);
  const folder = args.left ? args.text("a folder") : undefined;
  args.end();
  requireCut(bench);
  const { text, extension } = DOCUMENTS[name];
  return { text: await text(getState(), folder), file: `${defaultFolder(bench)}.${extension}` };
}

const copy: Verb = async (args, bench) => {
  const { text } = await documentOf(args, bench);
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    throw new Refusal("The browser doesn't let this page use the clipboard. Select the text, or download it.");
  }
  return "Copied.";
};

const save: Verb = async (args, bench) => {
  const { text, file } = await documentOf(args, bench);
  return download(new Blob([text], { type: "text/plain" }), file);
};

export const WORK = {
  score,
  measure,
  evaluate,
  distill,
  pairs,
  suggest,
  stop,
  open,
  copy,
  download: save,
  export: write,
};
