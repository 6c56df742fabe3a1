/** Playback is a clock in the page, so it is the same for a server and a replay. */

import { workspaceNamed } from "../workspaces";
import { getState, setState, store } from "./store";
import { trackOf } from "./track";

const FRAMES_PER_SECOND = 5;

export function keepTime(): void {
  let clock = 0;
  const tick = (own: number) => {
    const wait = new Promise((done) => setTimeout(done, 1000 / (FRAMES_PER_SECOND * getState().speed)));
    // It also waits for the frame's details, so that no frame is skipped at a deep zoom.
    void Promise.all([wait, workspaceNamed(getState().workspace).timeline?.frameReady?.()]).then(() => {
      if (own !== clock || !getState().playing) return;
      const track = trackOf(getState());
      if (!track) return setState({ playing: false });
      const next = Math.min(track.last, track.position + 1);
      setState({ ...track.moveTo(next), playing: next < track.last || track.growing });
      tick(own);
    });
  };
  store.subscribe((state, before) => {
    if (state.playing && !before.playing) tick(++clock);
  });
}
