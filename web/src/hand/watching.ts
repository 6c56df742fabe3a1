/** The camera's life, from the click that starts it. Frames and landmarks stay here, outside the page's store. */

import { createStore } from "zustand/vanilla";

import { messageOf } from "../api/source";
import { closeCamera, openCamera } from "./camera";
import { type Aim, carryOut, putBack } from "./carrying";
import { advance, type Gesture, NO_HAND, STALLED_AFTER_MS } from "./gesture";
import { type Landmark, poseOf } from "./pose";
import { loadTracker, type Tracker } from "./tracker";

export interface Watching {
  camera: "off" | "asking" | "loading" | "on";
  /** Why it is off, unless the user turned it off. */
  problem: string | null;
  gesture: Gesture;
  aim: Aim | null;
  landmarks: Landmark[] | null;
}

const FRAME_MS = 1000 / 30;
/** The tracker runs on the page's thread, so it rests for this share of the time that it took. */
const REST = 0.3;
const OFF: Watching = { camera: "off", problem: null, gesture: NO_HAND, aim: null, landmarks: null };

export const watching = createStore<Watching>(() => OFF);

let running: AbortController | null = null;

export function stopCamera(problem: string | null = null): void {
  running?.abort();
  running = null;
  watching.setState({ ...OFF, problem });
  putBack();
}

/** A script's click is not trusted. User activation would not do: it can be set during an agent's call. */
export async function startCamera(click: Event, video: HTMLVideoElement): Promise<void> {
  if (!click.isTrusted || click.type !== "click" || running) return;
  const { signal } = (running = new AbortController());
  const stop = (problem: string) => void (signal.aborted || stopCamera(problem));
  const hidden = () => document.hidden && stop("The camera stopped when the tab was hidden.");
  document.addEventListener("visibilitychange", hidden, { signal });
  watching.setState({ ...OFF, camera: "asking" });
  try {
    const stream = await openCamera();
    if (signal.aborted) return closeCamera(stream);
    signal.addEventListener("abort", () => (closeCamera(stream), (video.srcObject = null)));
    const [track] = stream.getVideoTracks();
    track?.addEventListener("ended", () => stop("The camera stopped. Check its cable and its permission."), { signal });
    video.srcObject = stream;
    watching.setState({ camera: "loading" });
    const [tracker] = await Promise.all([loadTracker(), video.play()]);
    if (!signal.aborted) await watch(video, () => !track?.muted, tracker, signal);
  } catch (error) {
    stop(messageOf(error));
  }
}

function see(landmarks: Landmark[] | null, aspect: number, time: number): void {
  const step = advance(watching.getState().gesture, landmarks && poseOf(landmarks, aspect), time);
  watching.setState({ camera: "on", gesture: step.gesture, aim: carryOut(step), landmarks });
}

async function watch(video: HTMLVideoElement, live: () => boolean, tracker: Tracker, signal: AbortSignal) {
  while (!signal.aborted) {
    const began = performance.now();
    const stalled = setTimeout(() => signal.aborted || see(null, 1, performance.now()), STALLED_AFTER_MS + 1);
    const pictured = live() && video.readyState >= video.HAVE_CURRENT_DATA && video.videoWidth > 0;
    const landmarks = pictured ? await tracker(video).finally(() => clearTimeout(stalled)) : null;
    clearTimeout(stalled);
    if (signal.aborted) return;
    const ended = performance.now();
    see(landmarks, video.videoWidth / video.videoHeight, ended);
    await new Promise((done) =>
      setTimeout(done, Math.max(FRAME_MS - (ended - began), Math.min(REST * (ended - began), 100))),
    );
  }
}
