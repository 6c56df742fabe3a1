/** What the playhead runs along in each workspace. The timeline's commands, keys, clock and controls know only this. */

import { withChat } from "../../chat/state/reducers";
import { columnsOf, furthest, playheadOf, shownIsWithheld, tokenAt } from "../../chat/state/select";
import type { State, WorkspaceName } from "./store";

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
  tokenAt(position: number): string;
  moveTo(position: number): Partial<State>;
  /** The changes for playing from `opening`. */
  startOver(): Partial<State>;
}

export type TrackInputs = Pick<State, "workspace" | "loaded" | "position" | "busy" | "chat" | "heard">;

function ofRun({ loaded, position, busy }: TrackInputs): Track | null {
  if (!loaded) return null;
  const { n_positions, n_frames, prompt_length, tokens } = loaded.info;
  // A generation plays from frame 0. A run has just that frame, so it plays through its prompt.
  const opening = n_frames > 1 ? prompt_length - 1 : 0;
  return {
    first: 0,
    last: n_positions - 1,
    origin: prompt_length - 1,
    frames: n_frames,
    opening,
    position,
    growing: busy !== null,
    tokenAt: (at) => tokens[at] ?? "",
    moveTo: (at) => ({ position: at }),
    startOver: () => ({ position: opening }),
  };
}

/** Every token of the turn is a frame, the message's too. */
function ofChat(state: TrackInputs): Track | null {
  const columns = columnsOf(state);
  const first = columns[0]?.position;
  if (first === undefined) return null;
  const { hold, shown } = state.chat;
  const [withheld, growing, last] = [shownIsWithheld(state), !furthest(state)?.complete, first + columns.length - 1];
  return {
    first,
    last,
    origin: first,
    frames: columns.length,
    opening: first,
    position: playheadOf(state),
    growing,
    tokenAt: (at) => tokenAt(columns, at, withheld),
    // Going to the last token of a reply that is under way follows it again.
    moveTo: (position) => ({ ...withChat(state, { position }), following: growing && position === last }),
    startOver: () => ({
      ...withChat(state, { position: first, withheld: hold && shown ? [shown] : [] }),
      following: false,
    }),
  };
}

const TRACKS: Record<WorkspaceName, (state: TrackInputs) => Track | null> = {
  explore: ofRun,
  chat: ofChat,
  probe: () => null,
  prune: () => null,
};

export const trackOf = (state: TrackInputs): Track | null => TRACKS[state.workspace](state);

/** Whether the playhead moves by itself. */
export const isMoving = ({
  playing,
  following,
  workspace,
}: Pick<State, "playing" | "following" | "workspace">): boolean => playing || (following && workspace === "chat");

/** The command for one step back, if there is anywhere to go. */
export const stepBack = ({ position, first, opening }: Track): string | null =>
  position === first ? null : position === opening ? `token ${position - 1}` : "step -1";
