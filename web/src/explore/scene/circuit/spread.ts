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
const SWEEPS = 6;
const LABEL_ROOM = 96;
const LABEL_HEIGHT = 19;

function crowding(dx: number, dy: number, radii: number): number {
  const distance = Math.hypot(dx, dy);
  const touching = Math.max(0, radii + 9 - distance);
  const inRow = Math.max(0, 1 - Math.abs(dy) / LABEL_HEIGHT) * Math.max(0, 1 - Math.abs(dx) / (LABEL_ROOM + radii));
  return 30 * touching + 90 * inRow + 26 * Math.exp(-((distance / 64) ** 2));
}

/** The x of each. Earlier bodies choose first. */
export function spread(bodies: Body[], ties: Tie[]): Map<string, number> {
  const xs = new Map(bodies.filter(({ left, right }) => left >= right).map(({ name, left }) => [name, left]));
  const free = bodies.filter(({ left, right }) => left < right);
  const tiesOf = new Map(free.map(({ name }) => [name, ties.filter(({ a, b }) => a === name || b === name)]));
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const { name, left, right, y, radius } of free) {
      const near = bodies.filter((other) => other.name !== name && xs.has(other.name) && Math.abs(other.y - y) < 130);
      const cost = (x: number) => {
        let total = Math.abs(x - (left + right) / 2) / 40;
        for (const other of near) total += crowding(x - (xs.get(other.name) ?? 0), y - other.y, radius + other.radius);
        for (const { a, b, strength } of tiesOf.get(name) ?? [])
          total += (strength * Math.abs(x - (xs.get(a === name ? b : a) ?? x))) / 14;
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
