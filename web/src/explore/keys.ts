/** Explore's own keys. */

import type { Keys } from "../shell/workspaces";
import { WHY_KEYS, whyKey } from "../why/keys";
import { atLayer } from "./Toolbar";

export const exploreKeys: Keys = {
  meanings: [
    ["↑ ↓", "The layer above or below"],
    ["1 2 3", "Model, layer, detail"],
    ["F", "Go to the selection"],
    ["U or Ctrl+Z", "Undo the last edit"],
    ["Esc", "Close the Features view, or deselect"],
    ...WHY_KEYS,
  ],
  lineFor(key, state) {
    const { loaded, view, selection, features } = state;
    if (!loaded) return null;
    const layer = view.layer + (view.level === 1 && view.cut === null ? 0 : key === "ArrowUp" ? 1 : -1);
    const otherLayer = layer >= 0 && layer < loaded.info.model.n_layers ? atLayer(view, layer, loaded) : null;
    const lines: Record<string, string | null> = {
      ArrowUp: otherLayer,
      ArrowDown: otherLayer,
      "1": "zoom macro",
      "2": "zoom meso",
      "3": "zoom micro",
      f: "focus",
      u: "undo",
      Undo: "undo",
      Escape: features.open ? "features off" : (whyKey(key, state) ?? (selection && "deselect")),
    };
    return lines[key] ?? whyKey(key, state);
  },
};
