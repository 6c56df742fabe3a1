/** Why's keys, which Explore and Chat share. */

import type { State } from "../shell/state/store";
import { selectLine } from "./lines";
import { partName } from "./names";
import { rankedNodes } from "./state/nodes";
import { askedInView } from "./state/select";

export const WHY_KEYS: [key: string, meaning: string][] = [
  ["W", "Why the next token?"],
  ["G", "A why's graph, or its circuit in 3D"],
  ["[ ]", "A why's parts, one by one"],
  ["Backspace", "Back from the why of a part"],
];

export function whyKey(key: string, state: State): string | null {
  if (key === "w") return "why";
  const [asked, { node, view }] = [askedInView(state), state.why];
  if (!asked) return null;
  if (key === "[" || key === "]") {
    const report = state.whyAnswers[asked.number]?.report;
    const names = report ? rankedNodes(report).map(({ part }) => partName(part)) : [];
    const next = names[names.indexOf(node ?? "") + (key === "]" ? 1 : -1)];
    return next ? selectLine(next) : null;
  }
  const lines: Record<string, string | null> = {
    g: `why view ${view === "graph" && state.workspace === "explore" ? "model" : "graph"}`,
    Backspace: asked.parent === null ? null : "why back",
    Escape: node && state.why.panel === "why" ? "why node off" : null,
  };
  return lines[key] ?? null;
}
