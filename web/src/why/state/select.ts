/** What follows from Why's state. */

import type { NodeGroup, WhyReport } from "../../api/messages.generated";
import { scopeOf } from "../../charts/text";
import type { Run } from "../../explore/state/types";
import type { State } from "../../shell/state/store";
import { partName } from "../names";
import type { Asked, WhyWork } from "./types";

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
  return own.find(({ id }) => id === why.shown) ?? own.at(-1);
}

export function groupsOf({ groups }: Asked, { diagram }: WhyReport): NodeGroup[] {
  if (groups || !diagram) return groups ?? [];
  const names = new Map(diagram.nodes.map(({ id, part }) => [id, partName(part)]));
  return diagram.groups.map(({ name, nodes }) => ({ name, nodes: nodes.map((id) => names.get(id) ?? id) }));
}

let last: { asked: Asked; shown: ShownWhy } | null = null;

/** The why to draw over Explore's run. It is the same object for as long as nothing in it changes. */
export function shownWhy(state: WhyInputs): ShownWhy | null {
  const run = runOf(state);
  const asked = askedOf(state, run?.origin);
  const report = asked && state.whyAnswers[asked.id]?.report;
  if (!asked || !report) return null;
  const edited = editsOf(run).join("\n") !== asked.edits.join("\n");
  if (last?.asked !== asked || last.shown.report !== report || last.shown.edited !== edited)
    last = {
      asked,
      shown: { id: asked.id, recording: asked.recording, report, groups: groupsOf(asked, report), edited },
    };
  return last.shown;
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
