/** What the stage lends to anything that points at it: a mouse, a finger or a hand. Points are in client pixels. */

export interface Point {
  x: number;
  y: number;
}

export interface StageSeam {
  /** Null while the stage isn't on show. */
  bounds(): DOMRect | null;
  /** The layer of the stack at a point. `slack` widens the stack sideways, for an input that is less exact. */
  layerAt(point: Point, slack?: number): number | null;
  overTray(point: Point): boolean;
  /** Draws the held layer at a point, or with null where a keyboard would hold it. It commits nothing. */
  carry(point: Point | null): void;
}

export const NO_STAGE: StageSeam = {
  bounds: () => null,
  layerAt: () => null,
  overTray: () => false,
  carry: () => undefined,
};

export const pruneStage: StageSeam = { ...NO_STAGE };
