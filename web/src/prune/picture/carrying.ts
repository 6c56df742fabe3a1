/** Picking a layer up with a mouse or a finger, and the seam through which a hand does the same. */

import { createStore } from "zustand/vanilla";

import { dispatch } from "../../shell/commands";
import { benchOf } from "../state/select";
import { getState, store } from "../../shell/state/store";
import { actorOf } from "../input";
import { type Angle, inside, layerAt, type Layout, turned, USUAL_ANGLE } from "./layout";
import { NO_STAGE, type Point, pruneStage, type StageSeam } from "./seam";

const DRAG_PIXELS = 5;

/** The held layer's place, the layer under the mouse, and the angle. These change too often for the page's store. */
export const pointing = createStore<{ carried: Point | null; hovered: number | null; angle: Angle }>(() => ({
  carried: null,
  hovered: null,
  angle: USUAL_ANGLE,
}));

const heldLayer = (): number | null => benchOf(getState())?.held?.layer ?? null;

function seamOf(element: HTMLElement, layout: () => Layout): StageSeam {
  const local = ({ x, y }: Point): Point => {
    const { left, top } = element.getBoundingClientRect();
    return { x: x - left, y: y - top };
  };
  return {
    bounds: () => element.getBoundingClientRect(),
    layerAt(point, slack) {
      const bench = benchOf(getState());
      return bench && layerAt(layout(), bench, local(point), slack);
    },
    overTray: (point) => inside(layout().tray, local(point)),
    carry: (point) => pointing.setState({ carried: point && local(point) }),
  };
}

/** One press, from down to up. It selects if it stays put, and only a release over the tray drops. */
function follow(element: HTMLElement, down: PointerEvent, layer: number): void {
  const [actor, over] = [actorOf(down), new AbortController()];
  let lifted = false;
  const on = (type: "pointermove" | "pointerup" | "lostpointercapture", handle: (event: PointerEvent) => void) =>
    element.addEventListener(type, (event) => event.pointerId === down.pointerId && handle(event), {
      signal: over.signal,
    });
  const end = (line: string | null) => {
    over.abort();
    if (line) void dispatch(line, actor);
  };
  const holding = () => lifted && heldLayer() === layer;
  on("pointermove", (event) => {
    if (!lifted && Math.hypot(event.x - down.x, event.y - down.y) < DRAG_PIXELS) return;
    if (!lifted || holding()) pruneStage.carry(event);
    if (!lifted) void dispatch(`prune hold ${layer}`, actor);
    lifted = true;
  });
  on("pointerup", (event) => {
    if (holding()) return end(pruneStage.overTray(event) ? "prune drop" : "prune cancel");
    pruneStage.carry(null);
    end(lifted ? null : `prune select ${layer}`);
  });
  on("lostpointercapture", () => end(holding() ? "prune cancel" : null));
  element.setPointerCapture(down.pointerId);
}

/** A drag that begins on the background. */
function turn(element: HTMLElement, down: PointerEvent): void {
  const [from, over] = [pointing.getState().angle, new AbortController()];
  const { signal } = over;
  const move = ({ pointerId, x, y }: PointerEvent) =>
    pointerId === down.pointerId && pointing.setState({ angle: turned(from, { x: x - down.x, y: y - down.y }) });
  element.addEventListener("pointermove", move, { signal });
  element.addEventListener("lostpointercapture", () => over.abort(), { signal });
  element.setPointerCapture(down.pointerId);
}

const onControl = ({ target }: PointerEvent): boolean =>
  (target as HTMLElement).closest("button, .card, .drawer") !== null;

export function watchStage(element: HTMLElement, layout: () => Layout): () => void {
  const gone = new AbortController();
  const { signal } = gone;
  const layerUnder = (event: PointerEvent) => (onControl(event) ? null : pruneStage.layerAt(event));
  const press = (event: PointerEvent) => {
    if (!event.isPrimary || event.button !== 0 || heldLayer() !== null || onControl(event)) return;
    const layer = pruneStage.layerAt(event);
    if (layer !== null) follow(element, event, layer);
    else if (!pruneStage.overTray(event)) turn(element, event);
  };
  const hover = (hovered: number | null) => hovered !== pointing.getState().hovered && pointing.setState({ hovered });
  element.addEventListener("pointerdown", press, { signal });
  element.addEventListener("pointermove", (event) => hover(heldLayer() === null ? layerUnder(event) : null), {
    signal,
  });
  element.addEventListener("pointerleave", () => hover(null), { signal });
  Object.assign(pruneStage, seamOf(element, layout));
  const stop = store.subscribe((state, before) => {
    if (benchOf(before)?.held && !benchOf(state)?.held) pointing.setState({ carried: null });
  });
  return () => {
    gone.abort();
    stop();
    Object.assign(pruneStage, NO_STAGE);
    pointing.setState({ carried: null, hovered: null });
  };
}
