/** Small statistics over arrays in which −∞ marks a cell with no value. */

import type { Histogram } from "../api/messages.generated";

const BINS = 24;

export const range = (start: number, stop: number): number[] =>
  Array.from({ length: Math.max(0, stop - start) }, (_, index) => start + index);

/** The first of 1, 2, 5, 10, 20… that is at least `least`. */
export function roundStep(least: number): number {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
}

export function moments(values: ArrayLike<number>): { mean: number; std: number } {
  const finite = Array.from(values).filter(Number.isFinite);
  const mean = finite.reduce((sum, value) => sum + value, 0) / (finite.length || 1);
  return { mean, std: Math.sqrt(finite.reduce((sum, value) => sum + (value - mean) ** 2, 0) / (finite.length || 1)) };
}

/** The values that leave `tail` of the finite ones out at each end. */
export function robustRange(values: number[], tail: number): [number, number] | null {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  const skipped = Math.floor(sorted.length * tail);
  const [low, high] = [sorted[skipped], sorted[sorted.length - 1 - skipped]];
  return low === undefined || high === undefined ? null : [low, high];
}

export function histogram(values: number[]): Histogram {
  const [least, most] = robustRange(values, 0) ?? [0, 1];
  const [low, high] = least === most ? [least - 0.5, most + 0.5] : [least, most];
  const counts = new Array<number>(BINS).fill(0);
  for (const value of values.filter(Number.isFinite)) {
    const bin = Math.min(BINS - 1, Math.floor(((value - low) / (high - low)) * BINS));
    counts[bin] = (counts[bin] ?? 0) + 1;
  }
  return { edges: range(0, BINS + 1).map((edge) => low + ((high - low) * edge) / BINS), counts };
}

/** The index in [start, stop) whose value is largest in size. A NaN wins, so that pooling never hides one. */
export function strongest(start: number, stop: number, valueAt: (index: number) => number): number {
  let [best, size] = [start, -1];
  for (let index = start; index < stop; index++) {
    const value = valueAt(index);
    if (Number.isNaN(value)) return index;
    if (value !== -Infinity && Math.abs(value) > size) [best, size] = [index, Math.abs(value)];
  }
  return best;
}

/** The indices of the `count` values largest in size, largest first. Zeros and cells with no value are left out. */
export function largest(values: ArrayLike<number>, count: number): number[] {
  const size = (index: number) => Math.abs(values[index] ?? 0);
  const ranked = range(0, values.length).filter((index) => Number.isFinite(values[index]) && size(index) > 0);
  return ranked.sort((a, b) => size(b) - size(a)).slice(0, count);
}

/** At most `size` positions around the focus, with `ahead` after it. It moves in big steps, so playback rarely shifts it. */
export function windowOf(position: number, length: number, size: number, ahead = 0): [start: number, stop: number] {
  const stop = Math.min(length, Math.max(size, (Math.floor((position + ahead) / (size / 2)) + 1) * (size / 2)));
  return [Math.max(0, stop - size), stop];
}
