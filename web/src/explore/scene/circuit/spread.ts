/** Where in its column each node stands: clear of the others and their labels, and near those that it is joined to. */

export interface Body {
  name: string;
  /** The range of x that it may take. One with no range stays where it is. */
  left: number;
  right: number;
  y: number;
  radius: number;
}

export interface Tie {
  a: string;
  b: string;
  /** From 0 to 1. */
  strength: number;
}

const STEP = 8;
const SWEEPS = 5;
const REACH = 130;
const LABEL_ROOM = 76;
const LABEL_HEIGHT = 16;

function crowding(dx: number, dy: number, radii: number): number {
  const distance = Math.sqrt(dx * dx + dy * dy);
  const touching = Math.max(0, radii + 9 - distance);
  const inRow =
    Math.max(0, 1 - Math.abs(dy) / (LABEL_HEIGHT + radii / 3)) *
    Math.max(0, 1 - Math.abs(dx) / (LABEL_ROOM + 3 * radii));
  return 30 * touching + 6 * radii * inRow + 22 * Math.exp(-((distance / 64) ** 2));
}

/** The x of each. Earlier bodies choose first. */
export function spread(bodies: Body[], ties: Tie[]): Map<string, number> {
  const xs = new Map(bodies.filter(({ left, right }) => left >= right).map(({ name, left }) => [name, left]));
  const free = bodies.filter(({ left, right }) => left < right);
  const tiesOf = new Map(free.map(({ name }) => [name, ties.filter(({ a, b }) => a === name || b === name)]));
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const { name, left, right, y, radius } of free) {
      const near = bodies
        .filter((other) => other.name !== name && xs.has(other.name) && Math.abs(other.y - y) < REACH)
        .map((other) => ({ x: xs.get(other.name) ?? 0, dy: y - other.y, radii: radius + other.radius }));
      const pulls = (tiesOf.get(name) ?? []).flatMap(({ a, b, strength }) => {
        const x = xs.get(a === name ? b : a);
        return x === undefined ? [] : [{ x, strength }];
      });
      const cost = (x: number) => {
        let total = 0.25 * radius ** 2 * ((2 * x - left - right) / (right - left)) ** 2;
        for (const other of near) total += crowding(x - other.x, other.dy, other.radii);
        for (const pull of pulls) total += (pull.strength * Math.abs(x - pull.x)) / 9;
        return total;
      };
      const steps = Math.max(2, Math.round((right - left) / STEP));
      let [best, least] = [left, Infinity];
      for (let step = 0; step <= steps; step++) {
        const x = left + ((right - left) * step) / steps;
        const found = cost(x);
        if (found < least) [best, least] = [x, found];
      }
      xs.set(name, best);
    }
  }
  return xs;
}
