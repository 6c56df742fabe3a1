/** The stack as three.js objects. The materials are unlit, so a slab's front is exactly the legend's colour. */

import * as THREE from "three";

import { INK, type Rgb } from "../../charts/palettes";
import type { Layout, Slab } from "./layout";

export interface Look {
  slab: Slab;
  colour: Rgb;
  outlined: boolean;
}

/** A time constant. The rows' CSS transition is about as long. */
const EASE_MS = 75;
/** Right, left, top, bottom, front and back. */
const SHADES = [0.5, 0.5, 0.74, 0.4, 1, 0.4];
const FRONT = 2000;

type Pose = Record<"x" | "y" | "width" | "height" | "depth", number>;
const PARTS = ["x", "y", "width", "height", "depth"] as const;

function shadedBox(): THREE.BoxGeometry {
  const box = new THREE.BoxGeometry().translate(0.5, -0.5, -0.5);
  const shades = SHADES.flatMap((shade) => Array<number>(12).fill(shade));
  return box.setAttribute("color", new THREE.Float32BufferAttribute(shades, 3));
}

/** Its front's top left corner goes to (x, y), and its depth is sheared up and to the right. */
function put(object: THREE.Object3D, { x, y, width, height, depth }: Pose, z: number, rise: number): void {
  object.matrix.set(width, 0, -depth, x, 0, height, -depth * rise, -y, 0, 0, depth, z, 0, 0, 0, 1);
  object.matrixWorldNeedsUpdate = true;
}

export class Tower {
  readonly group = new THREE.Group();
  private readonly box = shadedBox();
  private readonly edges = new THREE.EdgesGeometry(this.box);
  private readonly ink = new THREE.LineBasicMaterial({ color: INK.accent });
  private readonly spine = this.solid();
  private readonly slabs;
  private readonly spinePose: Pose = { x: NaN, y: NaN, width: NaN, height: NaN, depth: NaN };

  constructor(layers: number) {
    this.spine.material.color.set(INK.faint);
    this.slabs = Array.from({ length: layers }, () => {
      const [mesh, outline] = [this.solid(), new THREE.LineSegments(this.edges, this.ink)];
      mesh.add(outline);
      return { mesh, outline, pose: { ...this.spinePose } };
    });
  }

  /** Moves everything `ms` closer to where it belongs. Returns whether anything is still on its way. */
  advance(looks: Look[], layout: Layout, ms: number, carried: boolean): boolean {
    const share = 1 - Math.exp(-ms / EASE_MS);
    const moving = this.slabs.map(({ mesh, outline, pose }, layer) => {
      const look = looks[layer];
      if (!look) return false;
      const { slab, colour, outlined } = look;
      if (carried && slab.place === "held") Object.assign(pose, { x: slab.x, y: slab.y });
      const away = approach(pose, slab, share);
      const lifted = slab.place === "held" || (away && Math.abs(pose.width - slab.width) > 2);
      put(mesh, pose, lifted ? FRONT : 0, layout.rise);
      const ghost = slab.place === "ghost";
      mesh.material.color.setRGB(colour[0] / 255, colour[1] / 255, colour[2] / 255);
      Object.assign(mesh.material, { opacity: ghost ? 0.3 : 1, depthWrite: !ghost });
      mesh.renderOrder = ghost ? 1 : 0;
      outline.visible = outlined || ghost;
      return away;
    });
    return this.placeSpine(looks, layout, share) || moving.includes(true);
  }

  dispose(): void {
    for (const each of [this.box, this.edges, this.ink, this.spine.material]) each.dispose();
    for (const { mesh } of this.slabs) mesh.material.dispose();
  }

  /** The residual stream, which runs through the middle of every slab. */
  private placeSpine(looks: Look[], { stack, depth, rise, pitch, rem }: Layout, share: number): boolean {
    const tall = looks.filter(({ slab }) => slab.place !== "tray").length * pitch;
    const size = 0.45 * rem;
    const [top, bottom] = [stack.y + stack.height - tall - depth * rise, stack.y + stack.height + 0.7 * rem];
    const pose = { x: stack.x + (stack.width + depth) / 2, y: top, width: size, height: bottom - top, depth: size };
    const away = approach(this.spinePose, pose, share);
    put(this.spine, this.spinePose, -depth / 2, rise);
    return away;
  }

  private solid() {
    const offset = { polygonOffset: true, polygonOffsetFactor: 1, polygonOffsetUnits: 1 };
    const material = new THREE.MeshBasicMaterial({ vertexColors: true, transparent: true, ...offset });
    const mesh = Object.assign(new THREE.Mesh(this.box, material), { matrixAutoUpdate: false, frustumCulled: false });
    this.group.add(mesh);
    return mesh;
  }
}

/** A pose that has never been set goes straight to its goal. */
function approach(pose: Pose, goal: Pose, share: number): boolean {
  for (const part of PARTS) {
    const next = pose[part] + (goal[part] - pose[part]) * share;
    pose[part] = Math.abs(goal[part] - next) > 0.3 ? next : goal[part];
  }
  return PARTS.some((part) => pose[part] !== goal[part]);
}
