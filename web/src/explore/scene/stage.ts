/** The pictures on stage: their fades, what lies under the pointer, and where their labels fall. */

import * as THREE from "three";

import { circuitOverlay } from "./circuit/overlay";
import { PictureMesh } from "./meshes";
import type { Hit, Label, Picture } from "./picture";

/** Each runs from 0 to 1 as that view takes over. */
export const fades = { opened: 0, micro: 0, cut: 0, circuit: 0 };

export interface Placement {
  opacity: number;
  y: number;
  /** Whether its labels show and the pointer can reach it. */
  active: boolean;
}

export class Shown extends THREE.Group {
  labels: Label[] = [];
  place: () => Placement = () => ({ opacity: 1, y: 0, active: true });
  private readonly flat = new PictureMesh("flat");
  private readonly sheets: PictureMesh[] = [];

  show({ sheets, shapes, labels }: Picture): void {
    while (this.sheets.length < sheets.length) this.sheets.push(new PictureMesh("cells"));
    this.sheets.forEach((mesh, index) => (sheets[index] ? mesh.showSheet(sheets[index]) : mesh.replace({})));
    this.flat.showShapes(shapes);
    this.add(this.flat, ...this.sheets);
    this.labels = labels;
  }

  update(): void {
    const { opacity, y } = this.place();
    this.visible = opacity > 0.01;
    this.position.y = y;
    for (const mesh of [this.flat, ...this.sheets]) mesh.fade(opacity);
  }

  release(): void {
    for (const mesh of [this.flat, ...this.sheets]) mesh.release();
  }
}

export const onStage = new Set<Shown>();
export const activePictures = (): Shown[] => [...onStage].filter((shown) => shown.visible && shown.place().active);

const raycaster = new THREE.Raycaster();

/** `x` and `y` run from −1 to 1 across the canvas. */
export function hitAt(camera: THREE.Camera, x: number, y: number): Hit | null {
  const inCircuit = circuitOverlay.hitAt(x, y);
  if (inCircuit) return inCircuit;
  raycaster.setFromCamera(new THREE.Vector2(x, y), camera);
  const meshes = activePictures().flatMap((shown) => shown.children.filter((child) => child.visible));
  const found = raycaster.intersectObjects<PictureMesh>(meshes, false);
  // Among shapes in one plane, the one drawn last is on top.
  found.sort((a, b) =>
    Math.abs(a.distance - b.distance) > 1e-3 ? a.distance - b.distance : (b.faceIndex ?? 0) - (a.faceIndex ?? 0),
  );
  for (const each of found) {
    const hit = each.object.hit(each);
    if (hit) return hit;
  }
  return null;
}
