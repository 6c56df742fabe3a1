import type { State } from "../../shell/state/store";
import type { Track } from "../../shell/state/track";

export function runTrack({ loaded, position, busy }: State): Track | null {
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
