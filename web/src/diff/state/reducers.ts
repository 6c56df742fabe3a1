/** Changes to Diff's saved state. */

import type { State } from "../../shell/state/store";
import { sameExample } from "./select";
import { BUILTIN, type Comparison, type DiffWork, type Example, type Model, type Purpose, type Repair } from "./types";

type Holder = Pick<State, "diff">;
type Pair = Pick<Comparison, "base" | "tuned">;

const MOST_COMPARISONS = 20;
const [WINDOW, WINDOWS] = [64, 64];
const UNCHOSEN = { trigger: null, example: null, page: null, position: null };

export const withDiff = ({ diff }: Holder, changes: Partial<DiffWork>): Holder => ({ diff: { ...diff, ...changes } });

const samePair = (a: Pair, b: Pair): boolean => a.base.handle === b.base.handle && a.tuned.handle === b.tuned.handle;

export const withComparison = (state: Holder, pair: Pair, change: (now: Comparison) => Partial<Comparison>): Holder =>
  withDiff(state, {
    comparisons: state.diff.comparisons.map((each) => (samePair(each, pair) ? { ...each, ...change(each) } : each)),
  });

export const withRepair = (state: Holder, number: number, changes: Partial<Repair>): Holder =>
  withDiff(state, {
    repairs: state.diff.repairs.map((each) => (each.number === number ? { ...each, ...changes } : each)),
  });

/**
 * A pair that was compared before comes back as it was left. A new one takes over the text. Later versions of the same two
 * models take over the marks too, and never a result.
 */
export function withPair(state: Holder, base: Model, tuned: Model, context: number | null): Holder {
  const { comparisons } = state.diff;
  const [known, last] = [comparisons.find((each) => samePair(each, { base, tuned })), comparisons.at(-1)];
  const text = last?.text ?? { ...BUILTIN, typed: null, window: WINDOW, windows: WINDOWS };
  const { undo = [], keep = [] } = last?.base.name === base.name && last.tuned.name === tuned.name ? last : {};
  const fitted = { ...text, window: Math.min(text.window, context ?? Infinity) };
  const chosen = { ...(known ?? { ...UNCHOSEN, text: fitted, undo, keep, looks: {}, jobs: {} }), base, tuned };
  return withDiff(state, {
    comparisons: [...comparisons.filter((each) => each !== known), chosen].slice(-MOST_COMPARISONS),
  });
}

/** A prompt of the user's own stays on show. */
export const withText = (now: Comparison, text: Comparison["text"]): Partial<Comparison> => ({
  ...UNCHOSEN,
  text,
  example: now.example?.window === null ? now.example : null,
});

/** An example is marked once, and for one purpose. */
export function withMarks(now: Comparison, purpose: Purpose, added: Example[]): Partial<Comparison> {
  const others = (marks: Example[]) => marks.filter((mark) => !added.some((each) => sameExample(mark, each)));
  const lists = { undo: others(now.undo), keep: others(now.keep) };
  return { ...lists, [purpose]: [...lists[purpose], ...added] };
}
