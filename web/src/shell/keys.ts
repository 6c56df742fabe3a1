/** The keyboard. Each key is a command, but for those that only move the focus or open the help. */

import { dispatch } from "./commands";
import { getState, setState, type State } from "./state/store";
import { isMoving, stepBack, trackOf } from "./state/track";
import { workspaceNamed } from "./workspaces";

/** Those that every workspace has. */
export const KEYS: [key: string, meaning: string][] = [
  ["`", "Go to the terminal, or leave it"],
  ["/", "Go to the prompt or message box"],
  ["Space", "Play or pause"],
  ["← →", "Step one token"],
  ["Home, End", "First frame, last frame"],
  ["I", "Describe the model"],
  ["?", "This help"],
];

/** Null where the key has nowhere to go: holding an arrow at the end is no mistake. */
function lineFor(key: string, state: State): string | null {
  const name = key.length === 1 ? key.toLowerCase() : key;
  if (name === "i") return "info";
  const [track, { keys, timeline }] = [trackOf(state), workspaceNamed(state.workspace)];
  if (!track) return timeline ? null : keys.lineFor(name, state);
  const lines: Record<string, string | null> = {
    " ": isMoving(state) ? "pause" : "play",
    ArrowRight: track.position < track.last ? "step" : null,
    ArrowLeft: stepBack(track),
    Home: "rewind",
    End: `seek ${track.frames - 1}`,
  };
  return lines[name] ?? keys.lineFor(name, state);
}

/** Null for a combination that is the browser's. */
function nameOf({ key, ctrlKey, metaKey, altKey, shiftKey }: KeyboardEvent): string | null {
  if (altKey) return null;
  if (!ctrlKey && !metaKey) return key;
  return { z: shiftKey ? "Redo" : "Undo", y: ctrlKey ? "Redo" : null }[key.toLowerCase()] ?? null;
}

function onKey(event: KeyboardEvent): void {
  const key = nameOf(event);
  const target = event.target as HTMLElement;
  if (key === null || event.defaultPrevented || getState().helpOpen) return;
  // The browser closes an open menu on Esc, unless the key is taken here.
  if (key === "Escape" && document.querySelector(":popover-open")) return;
  const inTerminal = target.closest(".xterm") !== null;
  if (target.matches("input:not([type=range], [type=checkbox]), textarea, select")) {
    if (key !== "Escape" && !(inTerminal && key === "`")) return;
    target.blur();
  } else if (key === "`") {
    setState({ terminalOpen: true });
    const focus = () => document.querySelector<HTMLElement>(".xterm textarea")?.focus();
    focus();
    setTimeout(focus); // it may have been hidden until now
  } else if (key === "/") {
    document.querySelector<HTMLElement>("form textarea")?.focus();
  } else if (key === "?") {
    setState({ helpOpen: true });
  } else {
    // Space and Enter belong to a button that the keyboard brought the focus to, and holding one down presses it once.
    const presses = key === " " || key === "Enter";
    const pressed = target.matches("button:not([aria-current=page]), summary, [type=checkbox]");
    const line = presses && (event.repeat || pressed) ? null : lineFor(key, getState());
    if (!line) return;
    // The user has turned to the stage, so the next Enter is for that too.
    if (pressed && key.startsWith("Arrow")) target.blur();
    void dispatch(line, "key", key.startsWith("Arrow"));
  }
  event.preventDefault();
}

let clicked: HTMLButtonElement | null = null;

/** The second click of a double click neither starts the work again, nor presses what has taken the button's place. */
function onClick(event: MouseEvent): void {
  const button = (event.target as HTMLElement).closest("button");
  if (event.detail < 2) clicked = button;
  else if (button && (button !== clicked || button.matches(".primary, .working"))) {
    event.stopPropagation();
    event.preventDefault();
    button.blur();
  }
}

export function listenForKeys(): void {
  addEventListener("keydown", onKey);
  addEventListener("click", onClick, true);
  // A button clicked with the mouse lets go of the focus, so that Space goes on meaning play.
  addEventListener("click", (event) => event.detail > 0 && (event.target as HTMLElement).closest("button")?.blur());
}
