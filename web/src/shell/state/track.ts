/** What the playhead runs along in each workspace. The timeline's commands, keys, clock and controls know only this. */

import { workspaceNamed } from "../workspaces";
import type { State } from "./store";

export interface Track {
  first: number;
  last: number;
  /** The position of frame 0, and how many frames there are. */
  origin: number;
  frames: number;
  /** Where playback starts over. */
  opening: number;
  position: number;
  /** Whether more positions are on their way. */
  growing: boolean;
  /** Whether the playhead keeps up with them by itself. */
  following?: boolean;
  tokenAt(position: number): string;
  /** With `stay`, it doesn't go on to follow positions that are on their way. */
  moveTo(position: number, stay?: boolean): Partial<State>;
  /** The changes for playing from `opening`. */
  startOver(): Partial<State>;
}

export const trackOf = (state: State): Track | null => workspaceNamed(state.workspace).timeline?.track(state) ?? null;

/** Whether the playhead moves by itself. */
export const isMoving = (state: State): boolean => state.playing || Boolean(trackOf(state)?.following);

/** The command for one step back, if there is anywhere to go. */
export const stepBack = ({ position, first, opening }: Track): string | null =>
  position === first ? null : position === opening ? `token ${position - 1}` : "step -1";
