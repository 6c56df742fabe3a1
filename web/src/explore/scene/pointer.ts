/** Hover gives the number, a click inspects, and a double click goes there. */

import type * as THREE from "three";
import { createStore } from "zustand/vanilla";

import { dispatch } from "../../shell/commands";
import { unitName } from "../../charts/text";
import { getState, store } from "../../shell/state/store";
import { hoverNode } from "../../why/state/hover";
import type { Hit } from "./picture";
import { circuitOnShow } from "../state/colouring";
import type { Rig } from "./rig";
import { hitAt } from "./stage";

export const hover = createStore<{ hit: Hit | null; x: number; y: number }>(() => ({ hit: null, x: 0, y: 0 }));

/** The token that was clicked in a circuit, and where. "Why?" is offered there. */
export const offer = createStore<{ token: number | null; x: number; y: number }>(() => ({ token: null, x: 0, y: 0 }));

const DRAG_PIXELS = 4;

function lineFor(hit: Hit | null): string | null {
  const state = getState();
  if (hit?.line) return hit.line;
  if (!hit?.title || !hit.unit)
    return state.why.node && state.view.level === 1 && circuitOnShow(state) ? "why node off" : null;
  const elsewhere = hit.position !== undefined && hit.position !== state.position;
  return `inspect ${unitName(hit.unit)}${elsewhere ? ` --token ${hit.position}` : ""}`;
}

export function watchPointer(canvas: HTMLCanvasElement, camera: THREE.Camera, rig: Rig): () => void {
  const stop = new AbortController();
  const on = <K extends keyof HTMLElementEventMap>(name: K, handler: (event: HTMLElementEventMap[K]) => void) =>
    canvas.addEventListener(name, handler, { signal: stop.signal, capture: true, passive: true });
  const under = (event: MouseEvent) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    return hitAt(camera, ((event.clientX - left) / width) * 2 - 1, 1 - ((event.clientY - top) / height) * 2);
  };
  const hide = () => {
    const { hit } = hover.getState();
    if (hit) hover.setState({ hit: null });
    if (hit?.node) hoverNode(null);
  };
  let pressed = { x: 0, y: 0, touch: false };
  let lastWheel = 0;

  on(
    "pointerdown",
    (event) => (pressed = { x: event.clientX, y: event.clientY, touch: event.pointerType === "touch" }),
  );
  on("pointerleave", () => (hide(), hoverNode(null)));
  addEventListener("scroll", hide, { signal: stop.signal, passive: true });
  on("pointermove", (event) => {
    const hit = event.buttons ? null : under(event);
    const offered = hit?.token !== undefined && hit.token === offer.getState().token;
    canvas.style.cursor = hit?.line || (hit?.title && hit.unit) ? "pointer" : "grab";
    hover.setState({ hit: hit?.title && !offered ? hit : null, x: event.clientX, y: event.clientY });
    hoverNode(hit?.node ?? null);
  });
  on("wheel", (event) => {
    // The scene slides under the pointer as it zooms, so what counts is what it was on when the wheel began.
    if (event.timeStamp - lastWheel > 600 || !rig.pointed) rig.pointed = under(event);
    lastWheel = event.timeStamp;
    hide();
  });
  on("click", (event) => {
    if (Math.hypot(event.clientX - pressed.x, event.clientY - pressed.y) >= DRAG_PIXELS || event.detail > 1) return;
    const hit = under(event);
    const line = lineFor(hit);
    if (hit?.token !== undefined) {
      offer.setState({ token: hit.token, x: event.clientX, y: event.clientY });
      hide();
    }
    if (!line) return;
    // A finger can't hover, and on a phone the inspector is out of sight.
    void dispatch(line, "click").then(
      () =>
        pressed.touch &&
        hit?.title &&
        hit.token === undefined &&
        hover.setState({ hit: under(event), x: event.clientX, y: event.clientY }),
    );
  });
  on("dblclick", (event) => {
    const hit = under(event);
    void dispatch(hit?.unit ? `goto ${unitName(hit.unit)}` : "focus", "click");
  });
  const unsubscribe = store.subscribe((state, before) => {
    if ((["position", "view", "loaded", "compare"] as const).some((field) => state[field] !== before[field])) hide();
  });
  return () => (stop.abort(), unsubscribe());
}
