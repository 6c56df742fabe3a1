/** Where each node's label goes: beside it, over no node or other label, and off the strong edges if it can. */

export type Xy = readonly [x: number, y: number];
export type Box = readonly [left: number, top: number, right: number, bottom: number];

export interface Callout {
  name: string;
  at: Xy;
  radius: number;
  /** Of its text. A node that wants no label has 0. */
  width: number;
  /** It gets none once there are so many. */
  most: number;
}

export const CALLOUT_HEIGHT = 15;
/** Right, left, above, below, and the corners. */
const SIDES: Xy[] = [
  [1, 0],
  [-1, 0],
  [0, -1],
  [0, 1],
  [0.75, -0.75],
  [-0.75, -0.75],
  [0.75, 0.75],
  [-0.75, 0.75],
];

export const overlap = (a: Box, b: Box): boolean => a[0] < b[2] && a[2] > b[0] && a[1] < b[3] && a[3] > b[1];
export const within = ([left, top, right, bottom]: Box, [x, y]: Xy): boolean =>
  x >= left && x <= right && y >= top && y <= bottom;

export const boxAround = ([x, y]: Xy, width: number, height: number): Box => [
  x - width / 2,
  y - height / 2,
  x + width / 2,
  y + height / 2,
];

/** From each node to the middle of its label. Earlier ones choose first, and one that finds no room has none. */
export function placeCallouts(callouts: Callout[], bounds: Box, busy: Xy[]): Map<string, Xy> {
  const nodes = callouts.map(({ at, radius }) => boxAround(at, 2 * radius, 2 * radius));
  const [taken, offsets] = [[] as Box[], new Map<string, Xy>()];
  callouts.forEach(({ name, at, radius, width, most }, index) => {
    if (!width || offsets.size >= most) return;
    const options = SIDES.flatMap(([dx, dy], rank) => {
      const offset: Xy = [
        dx * (radius + 2) + (Math.sign(dx) * width) / 2,
        dy * (radius + 1) + (Math.sign(dy) * CALLOUT_HEIGHT) / 2,
      ];
      const box = boxAround([at[0] + offset[0], at[1] + offset[1]], width, CALLOUT_HEIGHT);
      const others = nodes.filter((_, other) => other !== index);
      const inside = within(bounds, [box[0], box[1]]) && within(bounds, [box[2], box[3]]);
      if (!inside || [...others, ...taken].some((other) => overlap(box, other))) return [];
      // Close to another node, it could be taken for that one's.
      const near = (across: number, up: number) =>
        others.filter((other) => overlap([box[0] - across, box[1] - up, box[2] + across, box[3] + up], other)).length;
      if (near(10, 0)) return [];
      const doubtful = near(16, 6);
      const covered = busy.filter((point) => within([box[0], box[1] - 6, box[2], box[3] + 6], point)).length;
      return [{ offset, box, cost: covered + 6 * doubtful + (rank < 2 ? rank : 3 + rank / 2) }];
    });
    const [best] = options.sort((a, b) => a.cost - b.cost);
    if (!best) return;
    taken.push([best.box[0] - 6, best.box[1], best.box[2] + 6, best.box[3]]);
    offsets.set(name, best.offset);
  });
  return offsets;
}
