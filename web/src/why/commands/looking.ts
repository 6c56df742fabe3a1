/** Looking at a why: its parts, its two views, and the whys that were asked earlier. */

import { Refusal } from "../../api/source";
import { number, plural, signed } from "../../charts/text";
import { exploreReply } from "../../chat/commands/chat";
import { withChat } from "../../chat/state/reducers";
import { placesOf, requireChat } from "../../chat/state/select";
import { showRun } from "../../explore/state/recordings";
import { fly, viewOf } from "../../explore/state/reducers";
import { toScene } from "../../features/state/select";
import { type Arguments, requireLoaded } from "../../shell/commands/arguments";
import { getState, setState } from "../../shell/state/store";
import { gistOf, partName, quoted } from "../names";
import { answered, pause } from "../state/asking";
import { askedInUse, askedInView, originInView, withWhy } from "../state/select";
import type { Asked } from "../state/types";
import { chosenIn, onePartIn, requireAnswered, requireAsked, told } from "./shown";

export function select(args: Arguments): string {
  if (args.peek()?.text.toLowerCase() === "off") {
    args.next("off");
    args.end();
    return (setState((state) => withWhy(state, { node: null })), "");
  }
  const shown = requireAnswered();
  const { key, nodes } = chosenIn(args, shown);
  args.end();
  setState((state) => withWhy(state, { node: key, panel: "why" }));
  const lines = nodes.map((node) => {
    const { part, score, activation } = node;
    const figures = [
      score !== null && `score ${signed(score, 3)}`,
      activation !== null && `activation ${number(activation, 3)}`,
    ];
    const token = part.kind === "answer" ? shown.report.question.target : shown.report.tokens[part.position];
    return `${partName(part)} ${quoted(token ?? "")}: ${[...figures, gistOf(node)].filter(Boolean).join(", ")}`;
  });
  return lines.join("\n");
}

/** From Chat, the reply becomes Explore's run first. */
export async function toExplore(): Promise<void> {
  const state = getState();
  if (state.workspace === "chat") await exploreReply(requireChat(state));
  else setState(toScene);
}

export async function view(args: Arguments): Promise<string> {
  const chosen = args.choice("a view", ["model", "graph"]);
  args.end();
  const { number: shown, ask } = requireAsked();
  await toExplore();
  setState((state) => ({
    ...withWhy(state, { view: chosen, shown }),
    ...(chosen === "model" && fly(state, { level: 1, block: null, cut: null })),
    position: Math.min(ask.position ?? state.position, requireLoaded().info.n_positions - 1),
  }));
  return "";
}

export async function open(args: Arguments): Promise<string> {
  const { part } = onePartIn(args, requireAnswered());
  const { kind, layer, index, position } = part;
  if ((kind !== "head" && kind !== "neuron" && kind !== "expert") || layer === null || index === null)
    throw new Refusal(`Level 3 shows heads, neurons and experts, and ${partName(part)} is none of them.`);
  await toExplore();
  if (position >= requireLoaded().info.n_positions)
    throw new Refusal("That part is inside the answer, whose tokens this run doesn't have.");
  const selection = { kind, layer, index, key: 0 };
  setState((state) => ({
    ...fly(state, { ...viewOf(selection), level: 3 }),
    ...withWhy(state, { view: "model", panel: "numbers" }),
    selection,
    position,
  }));
  return "";
}

export async function show(asked: Asked): Promise<string> {
  const state = getState();
  const run = state.runs.find(({ origin }) => origin === asked.origin);
  const reply = placesOf(state.chat.turns).find(({ reply: { recording } }) => recording === asked.origin);
  const chosen = { on: true, shown: asked.number, node: null, panel: "why" } as const;
  if (originInView(state) === asked.origin && ["explore", "chat"].includes(state.workspace))
    setState((now) => withWhy(now, chosen));
  else if (reply && (!run || state.workspace === "chat"))
    setState((now) => ({ ...withChat(now, { shown: asked.origin }), ...withWhy(now, chosen), workspace: "chat" }));
  else if (run) await showRun(run, "end", (now) => ({ ...toScene(now), ...withWhy(now, chosen) }));
  else throw new Refusal("That why is of a chat that was put aside. `chats` brings it back.");
  await answered();
  const progress = getState().whyAnswers[asked.number];
  if (progress?.state === "failed") throw new Refusal(progress.detail);
  return progress ? told(progress) : "";
}

export function askedIn(args: Arguments): Asked {
  const given = args.next("a why's number");
  args.end();
  const found = askedInUse(getState()).find((each) => String(each.number) === given);
  if (!found) throw new Refusal(`There is no why ${given}. \`why list\` shows them.`);
  return found;
}

export async function back(args: Arguments): Promise<string> {
  args.end();
  const { parent, ask } = requireAsked();
  const found = getState().why.asked.find((each) => each.number === parent);
  if (!found) throw new Refusal("This why didn't come from another. `why list` shows the earlier ones.");
  const node = ask.part ? partName(ask.part) : null;
  const showing = show(found);
  setState((state) => withWhy(state, { node }));
  return showing;
}

export function list(args: Arguments): string {
  args.end();
  const state = getState();
  const lines = askedInUse(state).map((asked) => {
    const run = state.runs.find(({ origin }) => origin === asked.origin);
    const edits = asked.edits?.length ? `, ${plural(asked.edits.length, "edit")}` : "";
    const where = `${run ? `run ${run.number}` : "chat"}${edits}, after token ${asked.ask.position ?? "?"}`;
    return `${asked === askedInView(state) ? "*" : " "} ${asked.number}  ${asked.title || "Why?"}  (${where})`;
  });
  return lines.join("\n") || "No why has been asked.";
}

export function forget(args: Arguments): string {
  const found = askedIn(args);
  const shown = found === askedInView(getState());
  setState((state) => withWhy(state, { asked: state.why.asked.filter((each) => each !== found), node: null }));
  if (shown && !askedInView(getState())) pause();
  return `Forgot why ${found.number}.`;
}
