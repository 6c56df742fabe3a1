/** What a gesture does on the stage. It acts through commands, as the hand, and ends no hold but its own. */

import { dispatch } from "../shell/commands";
import { pruneStage } from "../prune/picture/seam";
import { act } from "../prune/state/acting";
import { benchOf } from "../prune/state/select";
import { getState } from "../shell/state/store";
import type { Step } from "./gesture";
import type { Point } from "./smoothing";

const SLACK_PX = 60;
/** The cursor stops short of the stage's edges, so that a hand which overshoots the corner is still over the tray. */
const MARGIN = 0.025;

const inset = (share: number): number => MARGIN + share * (1 - 2 * MARGIN);

export interface Aim {
  /** In client pixels. */
  point: Point;
  /** The layer that is held, or else the one that a pinch would pick up. */
  layer: number | null;
  holding: boolean;
  overTray: boolean;
}

function heldByHand(): number | null {
  const held = benchOf(getState())?.held;
  return held?.input === "hand" ? held.layer : null;
}

let queue: Promise<unknown> = Promise.resolve();

/** Commands take a moment, so each step waits for the last, and then looks whether it still applies. */
const inTurn = (step: () => unknown): void => void (queue = queue.then(step, step));

const onShow = (): boolean => getState().workspace === "prune";

const pickUp = (layer: number): void =>
  inTurn(() => onShow() && !benchOf(getState())?.held && dispatch(`prune hold ${layer}`, "hand"));

const drop = (): void => inTurn(() => onShow() && heldByHand() !== null && dispatch("prune drop", "hand"));

/** A command would turn the page back to Prune, so from elsewhere it goes to the store. */
export const putBack = (): void =>
  inTurn(
    () => heldByHand() !== null && (onShow() ? dispatch("prune cancel", "hand") : act({ type: "cancel" }, "hand")),
  );

/** Null while there is no hand, or no stage. */
export function carryOut({ gesture, event }: Step): Aim | null {
  const bounds = pruneStage.bounds();
  const point = bounds && {
    x: bounds.left + inset(gesture.cursor.x) * bounds.width,
    y: bounds.top + inset(gesture.cursor.y) * bounds.height,
  };
  const overTray = point !== null && pruneStage.overTray(point);
  if (event === "release" && overTray) drop();
  else if (event) putBack(); // before a grab too, so that no pinch inherits a hold
  if (!point || gesture.phase === "absent") return null;
  const under = overTray ? null : pruneStage.layerAt(point, SLACK_PX);
  const held = gesture.phase === "pinched" ? heldByHand() : null;
  if (event === "grab" && under !== null) pickUp(under);
  if (held !== null) pruneStage.carry(point);
  return { point, layer: held ?? under, holding: held !== null, overTray };
}
