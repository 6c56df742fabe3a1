/** Playback is a clock in the page, so it is the same for a server and a replay. */

import { detailsSettled } from "./details";
import { getState, setState, store } from "./store";

const FRAMES_PER_SECOND = 5;

export function keepTime(): void {
  let clock = 0;
  const tick = (own: number) => {
    const wait = new Promise((done) => setTimeout(done, 1000 / (FRAMES_PER_SECOND * getState().speed)));
    // It also waits for the frame's details, so that no frame is skipped at a deep zoom.
    void Promise.all([wait, detailsSettled()]).then(() => {
      const { playing, position, loaded, busy } = getState();
      if (own !== clock || !playing) return;
      const last = (loaded?.info.n_positions ?? 0) - 1;
      const next = Math.min(last, position + 1);
      setState({ position: next, playing: next < last || busy !== null });
      tick(own);
    });
  };
  store.subscribe((state, before) => {
    if (state.playing && !before.playing) tick(++clock);
  });
}
