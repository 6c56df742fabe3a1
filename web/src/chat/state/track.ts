import type { State } from "../../shell/state/store";
import type { Track } from "../../shell/state/track";
import { withChat } from "./reducers";
import { columnsOf, furthest, playheadOf, shownIsWithheld, tokenAt } from "./select";

/** Every token of the turn is a frame, the message's too. */
export function chatTrack(state: State): Track | null {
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
    following: state.following,
    tokenAt: (at) => tokenAt(columns, at, withheld),
    // Going to the last token of a reply that is under way follows it again.
    moveTo: (position, stay) => ({
      ...withChat(state, { position }),
      following: !stay && growing && position === last,
    }),
    startOver: () => ({
      ...withChat(state, { position: first, withheld: hold && shown ? [shown] : [] }),
      following: false,
    }),
  };
}
