/** Two prompts' tokens in columns, so that what stands for each other is one above the other. */

import type { AlignedPair } from "../../api/messages.generated";
import { range } from "../../charts/statistics";

export interface Column {
  clean: number[];
  corrupt: number[];
  mark: "same" | "differs" | "unmatched";
  span: string | null;
}

function grouped({ clean, corrupt, sources }: AlignedPair): Pick<Column, "clean" | "corrupt">[] {
  if (!sources) {
    const within = (at: number, tokens: string[]) => (at < tokens.length ? [at] : []);
    return range(0, Math.max(clean.length, corrupt.length)).map((at) => ({
      clean: within(at, clean),
      corrupt: within(at, corrupt),
    }));
  }
  const columns: Pick<Column, "clean" | "corrupt">[] = [];
  let next = 0;
  const skipTo = (stop: number) => columns.push(...range(next, stop).map((at) => ({ clean: [at], corrupt: [] })));
  sources.forEach((from, at) => {
    const [first, before] = [from[0], columns.at(-1)];
    if (first !== undefined && before?.clean[0] === first) return void before.corrupt.push(at);
    skipTo(first ?? next);
    columns.push({ clean: from, corrupt: [at] });
    next = Math.max(next, ...from.map((source) => source + 1));
  });
  skipTo(clean.length);
  return columns;
}

export function columnsOf(pair: AlignedPair): Column[] {
  const text = (tokens: string[], positions: number[]) => JSON.stringify(positions.map((at) => tokens[at]));
  const spanAt = (spans: Record<string, number[]>, at = -1) =>
    Object.keys(spans).find((name) => spans[name]?.includes(at));
  return grouped(pair).map(({ clean, corrupt }) => ({
    clean,
    corrupt,
    mark:
      !pair.corrupt.length || text(pair.clean, clean) === text(pair.corrupt, corrupt)
        ? "same"
        : clean.length && corrupt.length
          ? "differs"
          : "unmatched",
    span: spanAt(pair.clean_spans, clean[0]) ?? spanAt(pair.corrupt_spans, corrupt[0]) ?? null,
  }));
}
