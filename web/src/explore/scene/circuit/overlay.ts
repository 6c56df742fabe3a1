/** The circuit on stage: how it changes from one picture to the next, its flow, and what lies under the pointer. */

import type * as THREE from "three";

import type { Pose } from "../layout";
import { type Hit, unitOf } from "../picture";
import { between } from "./between";
import { within, type Xy } from "./callouts";
import type { CircuitPicture } from "./circuitPicture";
import { type Project, projection } from "./geometry";
import { pathsThrough } from "./graph";
import { paintAnswer } from "./paint/answer";
import { cellCorners, paintBody } from "./paint/body";
import type { Brush, Target } from "./paint/brush";
import { paintEdges } from "./paint/edges";
import { paintGroups, paintNodes } from "./paint/nodes";
import { paintImage, paintWords } from "./paint/prompt";

const CHANGE_MS = 600;
const [SWEEP_MS, SWEEPS] = [1700, 2];
const eased = (t: number) => t * t * (3 - 2 * t);
const centreOf = ({ box }: Target): Xy => [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];

interface Painting {
  camera: THREE.Camera;
  home: Pose;
  opacity: number;
  selected: string | null;
  hovered: string | null;
}

function litBy({ strokes, glyphs }: CircuitPicture, name: string | null): Brush["lit"] {
  const paths = pathsThrough(strokes, name ?? "");
  if (!name || !(paths.size || glyphs.some(({ node }) => node.name === name))) return null;
  return { strokes: paths, nodes: new Set([name, ...[...paths].flatMap(({ source, target }) => [source, target])]) };
}

const encloses = (corners: readonly Xy[], [x, y]: Xy) =>
  corners.every(([x0, y0], index) => {
    const [x1, y1] = corners[(index + 1) % corners.length] ?? [x0, y0];
    return (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) <= 0;
  });

export class CircuitOverlay {
  private picture: CircuitPicture | null = null;
  private change: { from: CircuitPicture; start: number } | null = null;
  private flowing: { start: number; sweeps: number } | null = null;
  private photo: HTMLImageElement | null = null;
  private drawn: { project: Project; targets: Target[] } | null = null;

  /** Whether it is on its way to a new picture. Commands wait for that, but not for the flow. */
  get changing(): boolean {
    return this.change !== null;
  }

  get moving(): boolean {
    return this.changing || this.flowing !== null;
  }

  show(picture: CircuitPicture, calm: boolean, redraw: () => void): void {
    const [now, before] = [performance.now(), this.picture];
    const resized = before?.frame.width !== picture.frame.width || before.frame.height !== picture.frame.height;
    const from = this.present(now) ?? { ...picture, glyphs: [], strokes: [], tags: [], outcome: null };
    this.change = calm || (before && resized) ? null : { from, start: now };
    this.picture = picture;
    const asked = before?.report.question.position !== picture.report.question.position;
    if (!calm && picture.strokes.length && (asked || before?.strokes.length !== picture.strokes.length))
      this.flowing = { start: now + CHANGE_MS, sweeps: SWEEPS };
    if (picture.image && picture.image.source !== this.photo?.src)
      this.photo = Object.assign(new Image(), { onload: redraw, src: picture.image.source });
    redraw();
  }

  /** Once it has faded, so that the next one doesn't grow out of it. */
  clear(): void {
    Object.assign(this, { picture: null, change: null, flowing: null, drawn: null });
  }

  flowOnce(): void {
    if (this.picture?.strokes.length) this.flowing = { start: performance.now(), sweeps: 1 };
  }

  stopFlow(): void {
    this.flowing = null;
  }

  /** Returns the texts that were drawn. */
  paint(context: CanvasRenderingContext2D, { camera, home, opacity, selected, hovered }: Painting): string[] {
    const now = performance.now();
    const sweep = this.flowing ? (now - this.flowing.start) / SWEEP_MS : -1;
    if (opacity < 0.01 || sweep >= (this.flowing?.sweeps ?? 0)) this.flowing = null;
    if (opacity < 0.01 || now - (this.change?.start ?? now) >= CHANGE_MS) this.change = null;
    const picture = this.present(now);
    this.drawn = null;
    if (!picture || opacity < 0.01) return [];
    const project = projection(picture.frame, home, camera);
    const lit = litBy(picture, hovered) ?? litBy(picture, selected);
    const brush: Brush = { context, project, opacity, selected, lit, targets: [], texts: [] };
    context.save();
    Object.assign(context, { textBaseline: "middle", lineJoin: "round", lineCap: "round" });
    paintBody(brush, picture);
    paintImage(brush, picture, this.photo);
    paintGroups(brush, picture);
    paintEdges(brush, picture, this.flowing && sweep >= 0 ? sweep % 1 : null);
    paintWords(brush, picture);
    paintNodes(brush, picture);
    paintAnswer(brush, picture);
    context.restore();
    if (opacity > 0.5) this.drawn = { project, targets: brush.targets };
    return brush.texts;
  }

  /** `x` and `y` run from −1 to 1 across the canvas. Where nodes overlap, it is the nearest. */
  hitAt(x: number, y: number): Hit | null {
    const { picture, drawn } = this;
    if (!picture || !drawn) return null;
    const point: Xy = [((x + 1) / 2) * picture.frame.width, ((1 - y) / 2) * picture.frame.height];
    const distance = (target: Target) => Math.hypot(...centreOf(target).map((at, axis) => at - (point[axis] ?? 0)));
    const [found] = drawn.targets.filter(({ box }) => within(box, point)).sort((a, b) => distance(a) - distance(b));
    if (found) return found.hit();
    const end = picture.frame.across.length - 1;
    const layer = picture.frame.up
      .slice(1)
      .findIndex((_, at) => encloses(cellCorners(drawn, picture, at, 0, end), point));
    return layer < 0 ? null : { title: "", lines: [], unit: unitOf("layer", layer) };
  }

  /** The middle of each node, word and the answer, in pixels at the page's normal text size. */
  places(): Record<string, Xy> {
    return Object.fromEntries(this.drawn?.targets.map((target) => [target.name, centreOf(target)]) ?? []);
  }

  private present(now: number): CircuitPicture | null {
    const { picture, change } = this;
    return picture && change
      ? between(change.from, picture, eased(Math.min(1, (now - change.start) / CHANGE_MS)))
      : picture;
  }
}

export const circuitOverlay = new CircuitOverlay();
