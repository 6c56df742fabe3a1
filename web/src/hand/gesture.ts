/**
 * Pinch to hold, open to let go: a pure machine over timed poses.
 *
 * Only a hand that was seen to go from pinched to open releases. Every other end of a pinch is a loss.
 */

import type { Pose } from "./pose";
import { atRest, type Point, smooth, type Smoothed } from "./smoothing";

const CLOSED_UNDER = 0.25;
const OPEN_OVER = 0.45;
const DWELL_MS = 200;
const LOST_AFTER_MS = 400;
/** With no frame at all for so long, nobody knows what the hand did. */
export const STALLED_AFTER_MS = 1500;
/** A step of this share of the stage in one frame may be another hand. */
const JUMP = 0.5;

export interface Gesture {
  /** A hand is `found` until it has opened: one that arrives closed grabs nothing. */
  phase: "absent" | "found" | "open" | "pinched";
  cursor: Smoothed;
  /** The last pose's place, unsmoothed. */
  last: Point;
  frameAt: number;
  missingSince: number | null;
  /** Since when the fingers have asked for the next phase. */
  changingSince: number | null;
  /** It was out of sight for a moment, and hasn't been seen pinched since. */
  doubted: boolean;
}

export type GestureEvent = "grab" | "release" | "lose";
export interface Step {
  gesture: Gesture;
  event?: GestureEvent;
}

const CENTRE = { x: 0.5, y: 0.5 };
export const NO_HAND: Gesture = {
  phase: "absent",
  cursor: atRest(CENTRE),
  last: CENTRE,
  frameAt: 0,
  missingSince: null,
  changingSince: null,
  doubted: false,
};

const lost = ({ phase }: Gesture, gesture: Gesture): Step =>
  phase === "pinched" ? { gesture, event: "lose" } : { gesture };

/** `time` is in milliseconds, and `pose` is null for a frame with no hand. */
export function advance(before: Gesture, pose: Pose | null, time: number): Step {
  const missingFor = time - (before.missingSince ?? time);
  if (before.phase === "absent" || time - before.frameAt > STALLED_AFTER_MS || missingFor > LOST_AFTER_MS) {
    if (!pose) return lost(before, NO_HAND);
    return lost(before, { ...NO_HAND, phase: "found", cursor: atRest(pose.at), last: pose.at, frameAt: time });
  }
  if (pose) return follow(before, pose, time);
  const missingSince = before.missingSince ?? time;
  return { gesture: { ...before, frameAt: time, missingSince, changingSince: null, doubted: true } };
}

function follow(before: Gesture, { at, gap }: Pose, time: number): Step {
  const { phase } = before;
  const jumped = Math.hypot(at.x - before.last.x, at.y - before.last.y) > JUMP;
  const changing = phase === "open" ? gap < CLOSED_UNDER : gap > OPEN_OVER;
  const changingSince = changing ? ((jumped ? null : before.changingSince) ?? time) : null;
  // The cursor waits while the fingers change, so that a grab or a drop lands where it was aimed.
  const waits = changing && phase !== "found" && !jumped;
  const gesture: Gesture = {
    phase,
    cursor: waits ? before.cursor : smooth(before.cursor, at, (time - before.frameAt) / 1000),
    last: at,
    frameAt: time,
    missingSince: null,
    changingSince,
    doubted: (before.doubted || jumped) && gap >= CLOSED_UNDER,
  };
  if (changeOf(gesture) < 1) return { gesture };
  const changed: Gesture = { ...gesture, phase: phase === "open" ? "pinched" : "open", changingSince: null };
  if (phase === "found") return { gesture: changed };
  return { gesture: changed, event: phase === "open" ? "grab" : gesture.doubted ? "lose" : "release" };
}

/** How far the dwell has got, from 0 to 1. */
export const changeOf = ({ frameAt, changingSince }: Gesture): number =>
  changingSince === null ? 0 : Math.min(1, (frameAt - changingSince) / DWELL_MS);
