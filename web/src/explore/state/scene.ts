import { getState } from "../../shell/state/store";

/** What the scene lends to commands. It is `absent` once the page knows that it can't draw one. */
export const scene: {
  /** `still` ends a circuit's flow too, for a caller that may read pixels next. */
  settled(still: boolean): Promise<void>;
  screenshot: (() => Promise<Blob>) | null;
  absent: boolean;
} = {
  settled: () => Promise.resolve(),
  screenshot: null,
  absent: false,
};

/** The scene starts a moment after the first recording arrives. */
export async function sceneStarted(): Promise<void> {
  const expected = () => getState().loaded && getState().workspace === "explore" && !scene.absent && !document.hidden;
  for (let tries = 0; tries < 100 && expected() && !scene.screenshot; tries++) {
    await new Promise((done) => setTimeout(done, 30));
  }
}
