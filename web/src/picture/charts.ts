/** The 2D charts on show, as data. The panel draws them, and `export chart` writes them, from this one description. */

import type { Candidate, Inspection } from "../source/messages.generated";
import type { Batch } from "../source/source";
import { predictionsAt } from "../state/select";
import type { State } from "../state/store";
import type { Scale } from "./scale";
import { attentionScale, differenceOf, streamScale } from "./scales";
import { range } from "./statistics";
import { number, unitName } from "./text";

interface Named {
  name: string;
  title: string;
}

export interface Bars extends Named {
  kind: "bars";
  axis: string;
  quantity: string;
  labels: string[];
  values: number[];
  marked?: number;
}

/** Probabilities of tokens, beside those of another run if there is one. A null is below the other's top twenty. */
export interface Ranking extends Named {
  kind: "ranking";
  columns: string[];
  rows: { token: string; probs: (number | null)[] }[];
}

export interface Heatmap extends Named {
  kind: "heatmap";
  rowAxis: string;
  columnAxis: string;
  rows: string[];
  columns: string[];
  data: Float32Array;
  scale: Scale;
  markedRow?: number;
}

export type Chart = Bars | Ranking | Heatmap;
export type ChartInputs = Pick<State, "loaded" | "details" | "position" | "selection" | "display" | "compare" | "view">;

function ranking(
  title: string,
  now: Candidate[],
  before: Candidate[] | undefined,
  columns: string[],
  count: number,
): Ranking {
  const lists = before ? [before, now] : [now];
  const listed = before ? [...now.slice(0, count), ...before.slice(0, 2)] : now.slice(0, count);
  const rows = [...new Map(listed.map(({ id, token }) => [id, token]))].map(([id, token]) => ({
    token,
    probs: lists.map((list) => list.find((candidate) => candidate.id === id)?.prob ?? null),
  }));
  return {
    kind: "ranking",
    name: "predictions",
    title,
    columns: before ? columns : ["probability"],
    rows,
  };
}

function inspected({ unit, position, quantity, series, histogram }: Inspection, tokens: string[]): Bars[] {
  const over = unit.kind === "edge" ? "keys" : "tokens";
  const bins = histogram.counts.map(
    (_, bin) => `${number(histogram.edges[bin], 3)} to ${number(histogram.edges[bin + 1], 3)}`,
  );
  const common = { kind: "bars" as const, quantity };
  return [
    {
      ...common,
      name: "series",
      title: `By ${over.slice(0, -1)}`,
      axis: "token",
      labels: tokens.slice(0, series.length),
      values: series,
      marked: unit.kind === "edge" ? unit.key : position,
    },
    {
      ...common,
      name: "histogram",
      title: `Histogram over ${over}`,
      axis: quantity,
      quantity: "count",
      labels: bins,
      values: histogram.counts,
    },
  ];
}

function layerChange({ header, data }: Batch, position: number): Bars {
  const [layers = 0, parts = 0, length = 0] = header.shape;
  return {
    kind: "bars",
    name: "layers",
    title: "How far each layer's output moved",
    axis: "layer",
    quantity: "‖Δ resid_post‖",
    labels: range(0, layers).map(String),
    values: range(0, layers).map((layer) => data[(layer * parts + parts - 1) * length + position] ?? NaN),
  };
}

/** The panel has room for a few predictions; an export takes them `all`. */
export function chartsOf(state: ChartInputs, all = false): Chart[] {
  const { loaded, details, position, selection, display, compare } = state;
  if (!loaded) return [];
  const { tokens } = loaded.info;
  const charts: Chart[] = [];

  const change = differenceOf(loaded, details.difference ?? details.change);
  const [now, theirs] = [predictionsAt(state), change?.header.aligned?.[position]];
  const before = typeof theirs === "number" ? details.before?.header.predictions?.[theirs] : undefined;
  if (now)
    charts.push(
      ranking(
        loaded.info.model.task === "classify" ? "Class" : "Next token",
        now,
        before,
        typeof compare === "number" ? ["A", "B"] : ["unedited", "edited"],
        all ? now.length : selection && !before ? 3 : 5,
      ),
    );
  if (change && typeof theirs === "number") charts.push(layerChange(change, position));

  const { pattern, inspection, stream } = details;
  if (
    selection &&
    pattern?.query?.layer === selection.layer &&
    pattern.query.head === selection.index &&
    pattern.header.recording === loaded.info.id
  ) {
    const labels = tokens.slice(0, pattern.header.shape[2]);
    const scale = { ...attentionScale(display, false), threshold: 0 };
    const title = `Pattern of ${unitName({ ...selection, kind: "head" })}`;
    charts.push({
      kind: "heatmap",
      name: "pattern",
      title,
      rowAxis: "query",
      columnAxis: "key",
      rows: labels,
      columns: labels,
      data: pattern.data,
      scale,
      markedRow: position,
    });
  }
  if (selection && inspection && unitName(inspection.unit) === unitName(selection))
    charts.push(...inspected(inspection, tokens));
  if (stream?.header.recording === loaded.info.id) {
    const {
      start,
      shape: [count = 0, width = 0],
    } = stream.header;
    const scale = streamScale(loaded, stream.query?.layer ?? 0, differenceOf(loaded, details.difference), display);
    const [rows, columns] = [tokens.slice(start, start + count), range(0, width).map(String)];
    charts.push({
      kind: "heatmap",
      name: "stream",
      title: scale.quantity,
      rowAxis: "token",
      columnAxis: "dimension",
      rows,
      columns,
      data: stream.data,
      scale,
      markedRow: position - start,
    });
  }
  return charts;
}

/** Text is always quoted, and never begins like a formula, whatever a model wrote. */
export function csvCell(value: string | number | null): string {
  if (typeof value !== "string")
    return value === null || value === -Infinity ? "" : String(Number(value.toPrecision(9)));
  return `"${(/^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
}

function table(chart: Chart): (string | number | null)[][] {
  if (chart.kind === "ranking")
    return [["token", ...chart.columns], ...chart.rows.map(({ token, probs }) => [token, ...probs])];
  if (chart.kind === "bars")
    return [
      ["index", chart.axis, chart.quantity],
      ...chart.values.map((value, index) => [index, chart.labels[index] ?? "", value]),
    ];
  const width = chart.columns.length;
  return [
    [`${chart.rowAxis} \\ ${chart.columnAxis}`, ...chart.columns],
    ...chart.rows.map((label, row) => [label, ...chart.data.subarray(row * width, (row + 1) * width)]),
  ];
}

/** With a byte order mark, without which spreadsheets misread UTF-8. */
export const chartCsv = (chart: Chart): string =>
  `\ufeff${table(chart)
    .map((row) => row.map(csvCell).join(","))
    .join("\r\n")}\r\n`;
