/** What follows from Why's state. */

import type { NodeGroup, WhyReport } from "../../api/messages.generated";
import { scopeOf } from "../../charts/text";
import type { Run } from "../../explore/state/types";
import type { State } from "../../shell/state/store";
import { partName } from "../names";
import type { Asked, Progress, WhyWork } from "./types";

export const WHY_FIELDS = ["why", "whyAnswers", "runs", "run"] as const;
export type WhyInputs = Pick<State, (typeof WHY_FIELDS)[number]>;

export interface ShownWhy {
  id: string;
  recording: string;
  report: WhyReport;
  /** Their nodes are parts' names. */
  groups: NodeGroup[];
  /** Whether the run has other edits now than it had when it was asked. */
  edited: boolean;
}

export const withWhy = ({ why }: Pick<State, "why">, changes: Partial<WhyWork>): Pick<State, "why"> => ({
  why: { ...why, ...changes },
});

export const runOf = ({ runs, run }: Pick<State, "runs" | "run">): Run | undefined =>
  runs.find(({ number }) => number === run);

export const editsOf = (run: Run | undefined): string[] =>
  run?.edits.map(({ text, spec }) => text + (spec ? scopeOf(spec) : "")) ?? [];

/** The question on show for a run or a reply. */
export function askedOf({ why }: Pick<State, "why">, origin: string | null | undefined): Asked | undefined {
  const own = why.on ? why.asked.filter((each) => each.origin === origin) : [];
  return own.find(({ number }) => number === why.shown) ?? own.at(-1);
}

export function groupsOf({ groups }: Asked, { diagram }: WhyReport): NodeGroup[] {
  if (groups || !diagram) return groups ?? [];
  const names = new Map(diagram.nodes.map(({ id, part }) => [id, partName(part)]));
  return diagram.groups.map(({ name, nodes }) => ({ name, nodes: nodes.map((id) => names.get(id) ?? id) }));
}

export const isEdited = (state: Pick<State, "runs" | "run">, { edits }: Asked): boolean =>
  editsOf(runOf(state)).join("\n") !== edits?.join("\n");

let last: { asked: Asked; shown: ShownWhy } | null = null;

/** The why to draw over Explore's run. It is the same object for as long as nothing in it changes. */
export function shownWhy(state: WhyInputs): ShownWhy | null {
  const asked = askedOf(state, runOf(state)?.origin);
  const { id, report } = (asked && state.whyAnswers[asked.number]) ?? {};
  if (!asked || !report || !id) return null;
  const edited = isEdited(state, asked);
  if (last?.asked !== asked || last.shown.report !== report || last.shown.edited !== edited)
    last = { asked, shown: { id, recording: asked.ask.recording, report, groups: groupsOf(asked, report), edited } };
  return last.shown;
}

type Looking = Pick<State, "why" | "runs" | "run" | "chat" | "workspace">;

/** The reply on show in Chat, and the run on show anywhere else. */
export const originInView = (state: Looking): string | null =>
  state.workspace === "chat" ? state.chat.shown : (runOf(state)?.origin ?? null);

export const askedInView = (state: Looking): Asked | undefined => askedOf(state, originInView(state));

/** Those whose run or reply the tab still has. */
export function askedInUse({ why, runs, chat }: Pick<State, "why" | "runs" | "chat">): Asked[] {
  const replies = [...chat.earlier.flat(), ...chat.turns].flatMap((turn) => turn.replies);
  const origins = new Set([...runs.map(({ origin }) => origin), ...replies.map(({ recording }) => recording)]);
  return why.asked.filter(({ origin }) => origins.has(origin));
}

export const withAsked = (state: Pick<State, "why">, number: number, changes: Partial<Asked>): Pick<State, "why"> =>
  withWhy(state, { asked: state.why.asked.map((each) => (each.number === number ? { ...each, ...changes } : each)) });

export const isWorking = (progress: Progress | undefined): boolean =>
  !progress || ["queued", "running", "paused"].includes(progress.state);

/** The ids of the answers about these recordings, with the one on show first, for a replay to hold. */
export function answeredAbout(state: Looking, recordings: string[]): string[] {
  const [shown, own] = [askedInView(state), state.why.asked.filter(({ ask }) => recordings.includes(ask.recording))];
  return [...new Set(own.toSorted((a, b) => Number(b === shown) - Number(a === shown)).flatMap(({ id }) => id ?? []))];
}

const NONE = new Set<string>();
const removals = new WeakMap<Run["edits"], Set<string>>();

/** The names of the parts that Why's edits of the run on show set to zero. */
export function removedParts(state: Pick<State, "runs" | "run">): Set<string> {
  const edits = runOf(state)?.edits;
  if (!edits) return NONE;
  const found = removals.get(edits) ?? new Set(edits.flatMap(({ removes = [] }) => removes));
  removals.set(edits, found);
  return found;
}

/** The run's edits that Why has made since this was asked. */
export function laidSince(run: Run | undefined, asked: Asked): Run["edits"] {
  const words = editsOf(run);
  return run?.edits.filter(({ removes, own }, at) => removes && !own && !asked.edits?.includes(words[at] ?? "")) ?? [];
}
