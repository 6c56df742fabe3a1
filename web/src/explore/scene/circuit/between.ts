/** A picture on its way to the next: what both have moves, what is new grows in, and what has gone fades. */

import type { CircuitPicture } from "./circuitPicture";
import type { Spot } from "./geometry";

function blend<T extends { presence: number }>(
  before: T[],
  after: T[],
  t: number,
  key: (item: T) => string,
  move: (from: T, to: T) => Partial<T> = () => ({}),
): T[] {
  const [earlier, staying] = [new Map(before.map((item) => [key(item), item])), new Set(after.map(key))];
  return [
    ...before.filter((item) => !staying.has(key(item))).map((item) => ({ ...item, presence: item.presence * (1 - t) })),
    ...after.map((item) => {
      const from = earlier.get(key(item));
      return from ? { ...item, ...move(from, item), presence: t + from.presence * (1 - t) } : { ...item, presence: t };
    }),
  ];
}

/** `t` runs from 0 to 1. */
export function between(before: CircuitPicture, after: CircuitPicture, t: number): CircuitPicture {
  if (t >= 1) return after;
  const mix = (from: number, to: number) => from + (to - from) * t;
  const mixAll = (from: number[], to: number[]) =>
    from.length === to.length ? to.map((value, index) => mix(from[index] ?? value, value)) : to;
  const spot = (from: Spot, to: Spot): Spot => [mix(from[0], to[0]), mix(from[1], to[1]), mix(from[2], to[2])];
  const glyphs = blend(
    before.glyphs,
    after.glyphs,
    t,
    ({ node }) => node.name,
    (from, to) => ({ at: spot(from.at, to.at), radius: mix(from.radius, to.radius) }),
  );
  const places = new Map(glyphs.map(({ node, at }) => [node.name, at]));
  const strokes = blend(
    before.strokes,
    after.strokes,
    t,
    ({ source, target }) => `${source} ${target}`,
    (from, to) => ({ from: spot(from.from, to.from), to: spot(from.to, to.to), width: mix(from.width, to.width) }),
  );
  const [outcome = null] = blend(
    before.outcome && after.outcome ? [before.outcome] : [],
    after.outcome ? [after.outcome] : [],
    t,
    () => "",
  );
  return {
    ...after,
    frame: {
      ...after.frame,
      across: mixAll(before.frame.across, after.frame.across),
      up: mixAll(before.frame.up, after.frame.up),
    },
    glyphs,
    strokes: strokes.map((stroke) => ({
      ...stroke,
      from: places.get(stroke.source) ?? stroke.from,
      to: places.get(stroke.target) ?? stroke.to,
    })),
    tags: blend(
      before.tags,
      after.tags,
      t,
      ({ name, text }) => `${name} ${text}`,
      ({ offset: from }, { offset: to }) => ({ offset: [mix(from[0], to[0]), mix(from[1], to[1])] as const }),
    ),
    answer: { ...after.answer, at: spot(before.answer.at, after.answer.at) },
    outcome,
  };
}
