/** Chat's own keys. */

import { wordArgument } from "./commands/thoughts";
import { strongestOf } from "../charts/words";
import { columnAt, heardOf, playheadOf, shownLenses } from "./state/select";
import type { State } from "../shell/state/store";
import type { Keys } from "../shell/workspaces";
import { WHY_KEYS, whyKey } from "../why/keys";

/** The next of each rail's strongest words, up or down from the picked one. */
function neighbour(state: State, by: 1 | -1): string | null {
  const column = columnAt(heardOf(state, shownLenses(state)[0])?.columns ?? [], playheadOf(state));
  const tops = column?.words.flatMap((words) => strongestOf(words, state.chat.damping).slice(0, 1)) ?? [];
  const words = [...new Map(tops.map((word) => [word.id, word])).values()];
  const index = words.findIndex(({ id }) => id === state.chat.word?.id);
  const next = index < 0 ? words.at(by > 0 ? 0 : -1) : words[index + by];
  return next ? `word ${wordArgument(next)}` : null;
}

export const chatKeys: Keys = {
  meanings: [
    ["↑ ↓", "Pick each layer's strongest word"],
    ["T", "The word's trace, or the cloud"],
    ["R", "Raw or damped"],
    ["Esc", "Deselect the word"],
    ...WHY_KEYS,
  ],
  lineFor(key, state) {
    const { word, view, damping } = state.chat;
    if (key === "ArrowUp" || key === "ArrowDown") return neighbour(state, key === "ArrowUp" ? 1 : -1);
    const lines: Record<string, string | null> = {
      t: `view ${view === "cloud" ? "trace" : "cloud"}`,
      r: `damping ${damping ? "off" : "on"}`,
      Escape: whyKey(key, state) ?? (word && "word off"),
    };
    return lines[key] ?? whyKey(key, state);
  },
};
