/** Commands that choose, fit and fetch lenses, and set how their words are shown. */

import { fittedOn } from "../../charts/words";
import { newId, underWay } from "../../api/jobs";
import { offering, Refusal } from "../../api/source";
import { wordsSettled } from "../state/listening";
import { withChat } from "../state/reducers";
import { atTheEnd, lensesOf, shownLenses } from "../state/select";
import { requireChatModel } from "../state/speaking";
import { type ChatWork, LENS_IDS, type LensId } from "../state/types";
import { refreshStatus } from "../../shell/state/opening";
import { server } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { type Arguments, atFirst, wholeIn } from "../../shell/commands/arguments";
import type { Command } from "../../shell/commands/registry";

const group = "Lens";
export const FIT_PROMPTS = 16;

const ACTIONS: Record<string, (args: Arguments) => Promise<string>> = {
  async fit(args) {
    const lens = args.left ? args.choice("a lens that can be fitted", ["jacobian", "tuned"]) : "jacobian";
    const prompts = wholeIn(args.flag("prompts") ?? String(FIT_PROMPTS), "--prompts", 1, 10_000);
    args.end();
    requireChatModel();
    await server().jobs.launch({ type: "fit", id: newId(), lens, prompts });
    await refreshStatus();
    return `Fitting a ${lens} lens on text that the model samples itself. Chat goes on working; \`lens cancel\` stops the fit.`;
  },
  async cancel(args) {
    args.end();
    const [{ jobs }, fit] = [server(), getState().status?.fit];
    if (!fit || !underWay(fit)) return "No lens is being fitted.";
    await jobs.cancel(fit.id);
    await jobs.follow(fit.id);
    await refreshStatus();
    return "Stopped. `lens fit` goes on from there.";
  },
  async fetch(args) {
    args.end();
    requireChatModel();
    setState({ fetchingLens: true });
    await server()
      .json("POST /lenses/fetch")
      .finally(() => setState({ fetchingLens: false }));
    await refreshStatus();
    return listing();
  },
};

function listing(): string {
  const state = getState();
  const shown = shownLenses(state);
  const lines = lensesOf(state).map(
    (lens) => `${shown.includes(lens) ? "*" : " "} ${lens.id}: ${fittedOn(lens)}. ${lens.origin}`,
  );
  return lines.join("\n") || "There is no lens here. Load a language model.";
}

function requireOffered(id: LensId): LensId {
  const state = getState();
  const offered = lensesOf(state).map((lens) => lens.id);
  if (offered.includes(id)) return id;
  const message = `There is no ${id} lens here${offered.length ? `, only: ${offered.join(", ")}` : ""}.`;
  if (state.connection === "replay" || id === "logit") throw new Refusal(message);
  throw offering(message, "Fit one", `lens fit ${id}`);
}

async function choose(ids: LensId[]): Promise<string> {
  if (ids[0] === ids[1]) throw new Refusal("Give two different lenses to see them side by side.");
  const lenses = ids.map(requireOffered);
  setState((state) => withChat(state, { lenses }));
  await wordsSettled("all");
  return shownLenses(getState())
    .map((lens) => `${lens.title}, ${fittedOn(lens)}.`)
    .join("\n");
}

function toggle(
  name: "damping" | "calligram" | "hold",
  summary: string,
  also?: (on: boolean) => Partial<ChatWork>,
): Command {
  return {
    name,
    group,
    usage: `${name} <on|off>`,
    summary,
    immediate: name === "hold",
    complete: atFirst(["on", "off"]),
    run(args) {
      const on = args.choice("a setting", ["on", "off"]) === "on";
      args.end();
      setState((state) => withChat(state, { [name]: on, ...also?.(on) }));
      return "";
    },
  };
}

export const lensCommands: Command[] = [
  {
    name: "lens",
    group,
    usage: "lens [<lens> [<lens>]] | lens fit [jacobian|tuned] [--prompts N] | lens cancel | lens fetch",
    summary: "List the lenses, read with one, or with two side by side. Or fit one, or download the published one.",
    flags: { prompts: "value" },
    complete(typed, state) {
      const offered = lensesOf(state).map((lens) => lens.id);
      if (!typed.length) return [...offered, ...Object.keys(ACTIONS)];
      return typed.length > 1 ? [] : typed[0] === "fit" ? ["jacobian", "tuned"] : offered;
    },
    run(args) {
      if (!args.left) return listing();
      const first = args.choice("a lens or an action", [...LENS_IDS, "fit", "cancel", "fetch"]);
      if (first !== "fit" && args.flag("prompts") !== undefined) throw args.mistake("--prompts is for `lens fit`.");
      const action = ACTIONS[first];
      if (action) return action(args);
      const second = args.left ? [args.choice("a lens", LENS_IDS)] : [];
      args.end();
      return choose([first as LensId, ...second]);
    },
  },
  {
    name: "view",
    group,
    usage: "view <cloud|trace>",
    summary: "Fill the stage with the cloud of words, or with the picked word's trace over layers and tokens.",
    unlogged: true,
    complete: atFirst(["cloud", "trace"]),
    run(args) {
      const view = args.choice("a view", ["cloud", "trace"]);
      args.end();
      if (view === "trace" && !getState().chat.word)
        throw new Refusal("A trace is of one word. Click one first, or use: word <word>");
      setState((state) => withChat(state, { view }));
      return "";
    },
  },
  toggle("damping", "Weaken the words that a layer shows whatever the prompt is, or show raw probabilities."),
  toggle("calligram", "Draw a word that stays dominant as a silhouette, beside the cloud."),
  toggle("hold", "Hide a reply until the playhead reaches its end, so that the lens is read first.", (on) => {
    const { shown } = getState().chat;
    return { withheld: on && shown && !atTheEnd(getState()) ? [shown] : [] };
  }),
];
