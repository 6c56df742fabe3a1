/** The camera: eased flights that any input interrupts, and the level that its distance calls for. */

import CameraControls from "camera-controls";
import * as THREE from "three";
import { createStore } from "zustand/vanilla";

import { getState, setState, type State } from "../../shell/state/store";
import { circuitOnShow } from "../state/colouring";
import type { View } from "../state/types";
import { circuitPose, FIELD_OF_VIEW, levelAt, MODEL_HEIGHT, pitchOf, type Pose, poseOf, type Viewport } from "./layout";
import type { Hit } from "./picture";
import { fades } from "./stage";

CameraControls.install({ THREE });

const LONGEST_MOVE_MS = 650;
const FADE_MS = 300;

/** Where the camera looks and how much it sees, for the minimap. */
export const sight = createStore(() => ({ x: 0, y: 0, width: 0, height: 0, modelWidth: 1 }));

export class Rig {
  readonly controls: CameraControls;
  viewport: Viewport = { width: 1, height: 1, zoom: 1 };
  pointed: Hit | null = null;
  private lastInput = 0;
  private lastFrame = 0;
  private untouched = true;
  readonly calm = matchMedia("(prefers-reduced-motion: reduce)");

  constructor(
    private readonly camera: THREE.PerspectiveCamera,
    element: HTMLElement,
    private readonly redraw: () => void,
  ) {
    this.controls = new CameraControls(camera, element);
    Object.assign(this.controls, { smoothTime: 0.11, draggingSmoothTime: 0.05, minDistance: 3, maxDistance: 260 });
    Object.assign(this.controls, {
      minPolarAngle: 0.2,
      maxPolarAngle: 2,
      minAzimuthAngle: -1.35,
      maxAzimuthAngle: 1.35,
    });
    this.controls.addEventListener("control", () => {
      this.untouched = false;
      this.wake();
      this.followDistance();
    });
  }

  /** Frame the present view. */
  fly(eased: boolean): void {
    const pose = this.pose();
    this.untouched = true;
    this.face(pose, eased);
    void this.controls.dollyTo(pose.distance, eased && !this.calm.matches);
    if (!eased) Object.assign(fades, goals(getState()));
  }

  resize(viewport: Viewport): void {
    this.viewport = viewport;
    if (this.untouched) this.fly(false);
  }

  /** Advance one frame. Returns whether anything is still moving. */
  advance(): boolean {
    const now = performance.now();
    const elapsed = now - this.lastFrame;
    this.lastFrame = now;
    if (now - this.lastInput > LONGEST_MOVE_MS || this.calm.matches) this.arrive();
    const moved = this.controls.update(elapsed / 1000);
    let fading = false;
    for (const [name, goal] of Object.entries(goals(getState())) as [keyof typeof fades, number][]) {
      const step = this.calm.matches ? 1 : elapsed / FADE_MS;
      fades[name] += Math.min(step, Math.max(-step, goal - fades[name]));
      fading ||= Math.abs(goal - fades[name]) > 1e-6;
    }
    if (moved) this.report();
    return moved || fading;
  }

  private pose(): Pose {
    const state = getState();
    if (state.view.level === 1 && circuitOnShow(state)) return circuitPose(this.viewport);
    return poseOf(state.view, state.loaded?.info.model.n_layers ?? 1, this.viewport);
  }

  private wake(): void {
    this.lastInput = performance.now();
    this.lastFrame = Math.max(this.lastFrame, this.lastInput - 100); // time spent idle is not time spent moving
    this.redraw();
  }

  private face({ target, azimuth, polar }: Pose, eased: boolean): void {
    const smooth = eased && !this.calm.matches;
    void this.controls.moveTo(...target, smooth);
    void this.controls.rotateTo(azimuth, polar, smooth);
    this.wake();
  }

  /** Damping never quite ends, so a move that has had its time is finished. */
  private arrive(): void {
    const { controls } = this;
    const [{ radius, theta, phi }, target] = [
      controls.getSpherical(new THREE.Spherical(), true),
      controls.getTarget(new THREE.Vector3(), true),
    ];
    if (
      controls.getPosition(new THREE.Vector3(), true).distanceTo(controls.getPosition(new THREE.Vector3(), false)) <
      1e-9
    )
      return;
    void controls.moveTo(target.x, target.y, target.z, false);
    void controls.rotateTo(theta, phi, false);
    void controls.dollyTo(radius, false);
  }

  /** Crossing a threshold opens what the pointer is on. The camera drifts to it, and the wheel keeps the distance. */
  private followDistance(): void {
    const { view, loaded } = getState();
    const layers = loaded?.info.model.n_layers;
    if (!layers || view.cut !== null) return;
    const level = levelAt(
      this.controls.getSpherical(new THREE.Spherical(), true).radius,
      view.level,
      layers,
      this.viewport,
    );
    if (level === view.level) return;
    const next: View = { ...view, level };
    const { pointed } = this;
    if (view.level === 1) {
      const height = Math.min(MODEL_HEIGHT - 1e-6, Math.max(0, this.controls.getTarget(new THREE.Vector3(), true).y));
      Object.assign(next, { layer: pointed?.unit?.layer ?? Math.floor(height / pitchOf(layers)), head: 0 });
    }
    if (level === 3) {
      next.block = pointed?.block ?? view.block ?? (loaded.info.model.layers[next.layer]?.no_neurons ? "attn" : "mlp");
      if (pointed?.unit?.kind === "head" || pointed?.unit?.kind === "edge") next.head = pointed.unit.index;
    } else next.block = null;
    this.pointed = null;
    setState({ view: next });
    this.face(this.pose(), true);
  }

  private report(): void {
    const { x, y } = this.controls.getTarget(new THREE.Vector3(), false);
    const height = 2 * this.controls.distance * Math.tan((FIELD_OF_VIEW * Math.PI) / 360);
    sight.setState({ x, y, height, width: height * this.camera.aspect });
  }
}

const goals = (state: State): typeof fades => ({
  opened: Number(state.view.level > 1),
  micro: Number(state.view.level === 3),
  cut: Number(state.view.level === 1 && state.view.cut !== null),
  circuit: Number(circuitOnShow(state) !== null),
});
