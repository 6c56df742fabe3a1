/** The 2D charts on show, as data. The panel draws them, and `export chart` writes them, from this one description. */

import type { Candidate, Inspection, RecordingInfo, Unit } from "../api/messages.generated";
import { indicesIn, sidesOf } from "./state/stacks";
import type { Batch } from "../api/source";
import { changeAt, HEAT_PARTS, inspectionOf, patternOf, predictionsAt } from "./state/select";
import type { State } from "../shell/state/store";
import type { Scale } from "../charts/scale";
import { attentionScale, cutOf, differenceOf } from "./scales";
import { range } from "../charts/statistics";
import { number, unitName } from "../charts/text";
import type { Bars, Chart, Heatmap, Ranking } from "../charts/chart";
import { embeds, outputTitle } from "../shell/state/traits";

export type ChartInputs = Pick<
  State,
  "loaded" | "details" | "position" | "selection" | "display" | "compare" | "run" | "view"
>;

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
    id,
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

function layerChange(change: Batch, position: number): Bars {
  const layers = range(0, change.header.shape[0] ?? 0);
  return {
    kind: "bars",
    name: "layers",
    title: "How far each layer's output moved",
    axis: "layer",
    quantity: "‖Δ resid_post‖",
    labels: layers.map(String),
    values: layers.map((layer) => changeAt(change, layer, HEAT_PARTS, position)),
  };
}

/** Without the queries and keys at which an encoder-decoder's layer is idle. */
function pattern({ header, data }: Batch, head: Unit, info: RecordingInfo, state: ChartInputs): Heatmap {
  const [{ tokens }, [, sent = 0, width = 0], sides] = [info, header.shape, sidesOf(info, head.layer)];
  const [top, bottom] = indicesIn(range(header.start, header.start + sent), sides.queries);
  const [left, right] = indicesIn(range(0, width), sides.keys);
  const [start, queries] = [header.start + top, bottom - top];
  const cells = new Float32Array(queries * (right - left));
  for (const row of range(top, bottom))
    cells.set(data.subarray(row * width + left, row * width + right), (row - top) * (right - left));
  const name = unitName({ ...head, kind: "head" });
  const what = info.model.layers[head.layer]?.role === "cross" ? "Cross-attention" : "Pattern";
  return {
    kind: "heatmap",
    name: "pattern",
    title: sent < width ? `Queries ${start}–${start + queries - 1} of ${name}` : `${what} of ${name}`,
    rowAxis: "query",
    columnAxis: "key",
    rows: tokens.slice(start, start + queries),
    columns: tokens.slice(left, right),
    data: cells,
    scale: { ...attentionScale(state.display, false), threshold: 0 },
    markedRow: state.position >= start && state.position < start + queries ? state.position - start : undefined,
  };
}

function stream({ header, data }: Batch, scale: Scale, tokens: string[], position: number): Heatmap {
  const [count = 0, width = 0] = header.shape;
  return {
    kind: "heatmap",
    name: "stream",
    title: scale.quantity,
    rowAxis: "token",
    columnAxis: "dimension",
    rows: tokens.slice(header.start, header.start + count),
    columns: range(0, width).map(String),
    data,
    scale,
    markedRow: position - header.start,
  };
}

/** The panel has room for a few predictions; an export takes them `all`. */
export function chartsOf(state: ChartInputs, all = false): Chart[] {
  const { loaded, details, position, selection, display, compare, view } = state;
  if (!loaded) return [];
  const { tokens, model } = loaded.info;
  const charts: Chart[] = [];

  const change = differenceOf(loaded, details.difference ?? details.change);
  const [now, theirs] = [embeds(model) ? null : predictionsAt(state), change?.header.aligned?.[position]];
  const before = typeof theirs === "number" ? details.before?.header.predictions?.[theirs] : undefined;
  if (now && !(position < loaded.info.source_length)) {
    const columns = typeof compare === "number" ? [`A: run ${compare}`, `B: run ${state.run}`] : ["unedited", "edited"];
    const count = all ? now.length : selection && !before ? 3 : 5;
    charts.push(ranking(outputTitle(model), now, before, columns, count));
  }
  if (change && typeof theirs === "number") charts.push(layerChange(change, position));

  const [weights, inspection] = [patternOf(state), inspectionOf(state)];
  if (selection && weights) charts.push(pattern(weights, selection, loaded.info, state));
  if (inspection) charts.push(...inspected(inspection, tokens));
  const cut = cutOf(loaded, details, view.cut, display);
  if (cut) charts.push(stream(cut.batch, cut.scale, tokens, position));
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
