/** The keyboard. Each key is a command, but for those that only move the focus or open the help. */

import { dispatch } from "../commands";
import { firstPosition } from "../commands/timeline";
import { atLayer } from "../explore/Toolbar";
import { getState, setState, type State } from "../state/store";

export const KEYS: [key: string, meaning: string][] = [
  ["`", "Go to the terminal, or leave it"],
  ["Space", "Play or pause"],
  ["← →", "Step one token"],
  ["↑ ↓", "The layer above or below"],
  ["Home, End", "First frame, last frame"],
  ["1 2 3", "Model, layer, detail"],
  ["F", "Go to the selection"],
  ["U", "Undo the last edit"],
  ["I", "Describe the model"],
  ["Esc", "Deselect"],
  ["?", "This help"],
];

/** Null where the key has nowhere to go: holding an arrow at the end is no mistake. */
function lineFor(key: string, { loaded, position, playing, view, selection }: State): string | null {
  if (!loaded) return null;
  const { n_positions, n_frames, model } = loaded.info;
  const layer = view.layer + (view.level === 1 && view.cut === null ? 0 : key === "ArrowUp" ? 1 : -1);
  const otherLayer = layer >= 0 && layer < model.n_layers ? atLayer(view, layer, loaded) : null;
  const lines: Record<string, string | null> = {
    " ": playing ? "pause" : "play",
    ArrowRight: position < n_positions - 1 ? "step" : null,
    ArrowLeft: position === 0 ? null : position === firstPosition() ? `token ${position - 1}` : "step -1",
    ArrowUp: otherLayer,
    ArrowDown: otherLayer,
    Home: "rewind",
    End: `seek ${n_frames - 1}`,
    "1": "zoom macro",
    "2": "zoom meso",
    "3": "zoom micro",
    f: "focus",
    u: "undo",
    i: "info",
    Escape: selection ? "deselect" : null,
  };
  return lines[key.length === 1 ? key.toLowerCase() : key] ?? null;
}

function onKey(event: KeyboardEvent): void {
  const { key } = event;
  const target = event.target as HTMLElement;
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented || getState().helpOpen) return;
  const inTerminal = target.closest(".xterm") !== null;
  if (target.matches("input:not([type=range]), textarea, select")) {
    if (key !== "Escape" && !(inTerminal && key === "`")) return;
    target.blur();
  } else if (key === "`") {
    setState({ terminalOpen: true });
    const focus = () => document.querySelector<HTMLElement>(".xterm textarea")?.focus();
    focus();
    setTimeout(focus); // it may have been hidden until now
  } else if (key === "?") {
    setState({ helpOpen: true });
  } else {
    // Space belongs to a button that the keyboard brought the focus to.
    const line = key === " " && target.matches("button, summary") ? null : lineFor(key, getState());
    if (!line) return;
    void dispatch(line, "key", key.startsWith("Arrow"));
  }
  event.preventDefault();
}

export function listenForKeys(): void {
  addEventListener("keydown", onKey);
  // A button clicked with the mouse lets go of the focus, so that Space goes on meaning play.
  addEventListener("click", (event) => event.detail > 0 && (event.target as HTMLElement).closest("button")?.blur());
}
