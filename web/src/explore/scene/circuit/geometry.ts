/** Places in the circuit's picture, the curve of an edge, and how the camera sees both. */

import * as THREE from "three";

import { range } from "../../../charts/statistics";
import { FIELD_OF_VIEW, type Pose } from "../layout";
import type { Xy } from "./callouts";

/** Where the framed view shows a point, in pixels from the top left; and how far back it is, from 0 to 1. */
export type Spot = readonly [x: number, y: number, depth: number];

export interface Frame {
  width: number;
  height: number;
  /** The x at which each token begins and the y at which each layer does, with one more for the end. */
  across: number[];
  up: number[];
  /** How much narrower a plate looks at its back. */
  recession: number;
}

/** Of a layer's height: where its plate's front is, and how far the plate rises from there. */
const [FRONT, RISE] = [0.12, 0.7];

/** On a layer's plate, straight behind the x of its front. */
export function onPlate({ width, up, recession }: Frame, x: number, layer: number, depth: number): Spot {
  const [floor = 0, ceiling = 0] = [up[layer], up[layer + 1]];
  return [x + (width / 2 - x) * recession * depth, floor + (ceiling - floor) * (FRONT + RISE * depth), depth];
}

/** An edge leaves upwards and arrives from below. Between two nodes of one height it is nearly straight. */
export function edgePoints([x0, y0]: Xy | Spot, [x1, y1]: Xy | Spot, steps: number, share = 1): Xy[] {
  const rise = Math.max(0.5 * (y0 - y1), Math.min(14, 0.12 * Math.abs(x1 - x0)));
  return range(0, steps + 1).map((step) => {
    const t = (share * step) / steps;
    const [a, b, c, d] = [(1 - t) ** 3, 3 * (1 - t) ** 2 * t, 3 * (1 - t) * t * t, t ** 3];
    return [(a + b) * x0 + (c + d) * x1, a * y0 + b * (y0 - rise) + c * (y1 + rise) + d * y1];
  });
}

export type Project = (spot: Spot) => Xy;

/** Each spot lies in space on the ray through its pixel, so the camera at `home` shows the picture as it was laid out. */
export function projection({ width, height, recession }: Frame, home: Pose, camera: THREE.Camera): Project {
  const unit = (2 * home.distance * Math.tan((FIELD_OF_VIEW * Math.PI) / 360)) / height;
  const toScreen = new THREE.Matrix4().multiplyMatrices(camera.projectionMatrix, camera.matrixWorldInverse);
  const point = new THREE.Vector3();
  return ([x, y, depth]) => {
    const further = 1 / (1 - recession * depth);
    point
      .set(
        home.target[0] + (x - width / 2) * unit * further,
        home.target[1] - (y - height / 2) * unit * further,
        home.distance * (1 - further),
      )
      .applyMatrix4(toScreen);
    return [((point.x + 1) / 2) * width, ((1 - point.y) / 2) * height];
  };
}
