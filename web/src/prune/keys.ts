/** Prune's keys: all that a mouse can do to the stack. */

import { benchOf, keptLayers } from "./state/select";
import type { Bench } from "./state/types";
import type { Keys } from "../shell/workspaces";

function walk(bench: Bench, key: string): string | null {
  const [kept, { selected }] = [keptLayers(bench), bench];
  const steps: Record<string, number | undefined> = {
    ArrowUp: kept.find((layer) => selected === null || layer > selected),
    ArrowDown: kept.findLast((layer) => selected === null || layer < selected),
    Home: kept[0],
    End: kept.at(-1),
  };
  return steps[key] === undefined ? null : `prune select ${steps[key]}`;
}

export const pruneKeys: Keys = {
  meanings: [
    ["↑ ↓", "Select a layer"],
    ["Enter", "Pick it up; again, drop it in the tray"],
    ["Esc", "Put it back, or deselect"],
    ["R", "Restore the selected layer"],
    ["U, Z or Ctrl+Z", "Undo"],
    ["Y or Ctrl+Shift+Z", "Redo"],
    ["E", "Open or close the export drawer"],
  ],
  lineFor(key, state) {
    const bench = benchOf(state);
    if (!bench) return null;
    const { selected, held, plan, past, future, exportOpen } = bench;
    if (held) return key === "Enter" || key === " " ? "prune drop" : key === "Escape" ? "prune cancel" : null;
    if (exportOpen) return key === "Escape" || key === "e" ? "prune drawer close" : null;
    const removed = selected !== null && plan.drop.includes(selected);
    const hold = selected === null || removed ? null : `prune hold ${selected}`;
    const undo = past.length ? "prune undo" : null;
    const redo = future.length ? "prune redo" : null;
    const lines: Record<string, string | null> = {
      Enter: hold,
      " ": hold,
      Escape: selected === null ? null : "prune select off",
      r: removed ? `prune restore ${selected}` : null,
      u: undo,
      z: undo,
      Undo: undo,
      y: redo,
      Redo: redo,
      e: "prune drawer open",
    };
    return lines[key] ?? walk(bench, key);
  },
};
