/** Columns arrive in groups. While the playhead follows them it moves a token at a time, faster the further behind it is. */

import { getState, setState, type State, store } from "../../shell/state/store";
import { withChat } from "./reducers";
import { atTheEnd, columnsOf, furthest, playheadOf } from "./select";
import { LENS_IDS } from "./types";

const CATCH_UP_MS = 900;
const [FASTEST_MS, SLOWEST_MS] = [30, 130];
/** Further behind than this, as after a long message, it takes several tokens at a step. */
const MOST_BEHIND = 60;

let timer: ReturnType<typeof setTimeout> | undefined;

const behind = (): number => (columnsOf(getState()).at(-1)?.position ?? 0) - playheadOf(getState());

const stalled = ({ chat, heardProblems, busy }: State): boolean =>
  !busy && LENS_IDS.some((lens) => heardProblems[`${chat.shown}/${lens}`]);

function advance(): void {
  timer = undefined;
  const state = getState();
  if (!state.following) return;
  // A held reply is there to be watched, so it keeps its pace even with reduced motion.
  const still = matchMedia("(prefers-reduced-motion: reduce)").matches && !state.chat.hold;
  const stride = still || document.hidden || state.workspace !== "chat" ? behind() : Math.ceil(behind() / MOST_BEHIND);
  setState(withChat(state, { position: playheadOf(state) + stride }));
}

export function keepPace(): void {
  store.subscribe((state) => {
    const { following, chat, busy } = state;
    if (following && behind() > 0)
      timer ??= setTimeout(advance, Math.min(SLOWEST_MS, Math.max(FASTEST_MS, CATCH_UP_MS / behind())));
    else if (following && (furthest(state)?.complete || stalled(state))) setState({ following: false });
    else if (chat.withheld.length && !busy && atTheEnd(state)) setState(withChat(state, { withheld: [] }));
  });
}
