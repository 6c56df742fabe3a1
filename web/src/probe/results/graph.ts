/** A result's sparse graph at a chosen size, and where its nodes stand. */

import type { GraphInput, GraphNode, GraphPage, Quantity, SparseGraph } from "../../api/messages.generated";
import { range } from "../../charts/statistics";
import { quantityNamed, type Result, tensorNamed, tensorsOf, valuesOf } from "./result";
import { type Sheet, sheetOf } from "./sheet";

export interface Edge {
  name: string;
  from: GraphNode;
  /** Several where heads share a K or V. */
  to: GraphNode[];
  input: GraphInput["kind"];
  score: number;
  low: number;
  high: number;
}

export interface Graph extends Pick<SparseGraph, "nodes" | "note"> {
  weight: Quantity;
  /** How many edges there are in all, and at this size. */
  total: number;
  count: number;
  /** The strongest of those, strongest first. */
  edges: Edge[];
  /** What was measured on subgraphs, by their size. */
  curve: Sheet | null;
}

const MOST_DRAWN = 500;

function build(result: Result, sparse: SparseGraph, weight: Quantity, size: number): Graph {
  const { nodes, inputs, note } = sparse;
  const [scores, joins] = [valuesOf(result, weight.tensor), tensorNamed(result, sparse.joins)?.data];
  const edgeOf = (index: number): Edge[] => {
    const at = (name: string | undefined) => valuesOf(result, name)[index] ?? NaN;
    const [from, target] = [nodes[at(sparse.source)], at(sparse.target)];
    const input = inputs[target] ?? { name: nodes[target]?.name, kind: "stream" as const, nodes: [target] };
    const to = input.nodes.flatMap((node) => nodes[node] ?? []);
    const numbers = { score: at(weight.tensor), low: at(weight.interval?.low), high: at(weight.interval?.high) };
    return from && to.length ? [{ name: `${from.name}->${input.name}`, from, to, input: input.kind, ...numbers }] : [];
  };
  const strength = (edge: number) => Math.abs(scores[edge] ?? 0) || 0;
  const joined = range(0, scores.length).filter((edge) => !joins || (joins[edge] ?? Infinity) <= size);
  const kept = joined.sort((a, b) => strength(b) - strength(a)).slice(0, size);
  const measured = quantityNamed(result, sparse.curve);
  const curve = measured ? sheetOf(result, measured, null) : null;
  const all = kept.slice(0, MOST_DRAWN).flatMap(edgeOf);
  // A shared K or V serves many heads. Its edge goes to those that pass something on, if any does.
  const sources = new Set(all.map(({ from }) => from));
  const edges = all.map((edge) => {
    const to = edge.to.filter((node) => sources.has(node));
    return to.length ? { ...edge, to } : edge;
  });
  return { nodes, note, weight, total: scores.length, count: kept.length, edges, curve };
}

/** The server has chosen the edges, and counted them. */
function paged(result: Result, { graph, tensors, count, total }: GraphPage, weight: Quantity): Graph {
  const held = { ...result, tensors: { ...result.tensors, ...tensorsOf(tensors) } };
  return { ...build(held, graph, weight, MOST_DRAWN), count, total };
}

const latest = new WeakMap<Result, [size: number, graph: Graph]>();

/** The largest subgraph of at most `size` edges. */
export function graphAt(result: Result, sparse: SparseGraph, weight: Quantity, size: number): Graph {
  const known = latest.get(result);
  const fetched = result.paged && result.page?.graph;
  const graph =
    known?.[0] === size ? known[1] : fetched ? paged(result, fetched, weight) : build(result, sparse, weight, size);
  latest.set(result, [size, graph]);
  return graph;
}

export const measuredSizes = ({ curve }: Graph): number[] => curve?.axes[0]?.numbers ?? [];

/** The curve's cell for the size on show. Null unless a subgraph of just so many edges was measured. */
export function measuredCell(graph: Graph): number | null {
  const cell = measuredSizes(graph).indexOf(graph.count);
  return Number.isNaN(graph.curve?.values[cell] ?? NaN) ? null : cell;
}

export const touches = (edge: Edge, name: string | null): boolean =>
  edge.name === name || edge.from.name === name || edge.to.some((node) => node.name === name);

/** Those that a drawn edge touches, in forward order. */
export function nodesDrawn({ nodes, edges }: Graph): GraphNode[] {
  const used = new Set(edges.flatMap((edge) => [edge.from, ...edge.to]));
  return nodes.filter((node) => used.has(node));
}

/** So many heads stand side by side. More in one layer take another row. */
const COLUMNS = 16;

/** Each as near to its own place as it can be, a column apart from the next. */
function spaced(wanted: number[]): number[] {
  let edge = -Infinity;
  return wanted.map((x, index) => {
    edge = Math.min(Math.max(x, edge + 1 / COLUMNS), 1 - (wanted.length - index) / COLUMNS);
    return edge;
  });
}

/** From 0 to 1, with the input at the bottom and MLPs at the right. Heads stand by their numbers. */
export function places(graph: Graph): Map<GraphNode, [x: number, y: number]> {
  const nodes = nodesDrawn(graph);
  const heads = graph.nodes.reduce(
    (most, { kind, index }) => Math.max(most, kind === "head" ? (index ?? 0) + 1 : 1),
    1,
  );
  const columned = nodes.every(({ kind, position }) => kind !== "head" || position === null);
  const rows = [...new Set(nodes.flatMap((node) => node.layer ?? []))]
    .sort((a, b) => a - b)
    .flatMap((layer) => {
      const own = nodes.filter((node) => node.layer === layer);
      const [first, others] = [own.filter(({ kind }) => kind === "head"), own.filter(({ kind }) => kind !== "head")];
      const count = Math.ceil(first.length / COLUMNS) || 1;
      return range(0, count).map((row) => ({
        heads: first.filter((_, index) => index % count === row),
        others: row === count - 1 ? others : [],
      }));
    });
  const placed = new Map<GraphNode, [number, number]>();
  const spread = (row: GraphNode[]) => row.map((_, index) => (index + 0.5) / row.length);
  const put = (row: GraphNode[], xs: number[], y: number) =>
    row.forEach((node, index) => placed.set(node, [xs[index] ?? 0, y]));
  const [inputs = [], outputs = []] = [false, true].map((last) =>
    nodes.filter(({ kind, layer }) => layer === null && (kind === "logits") === last),
  );
  put(inputs, spread(inputs), 0);
  rows.forEach(({ heads: own, others }, row) => {
    const height = (lift: number) => (row + 1 + lift) / (rows.length + 1.3);
    const xs = columned ? spaced(own.map(({ index }) => (index ?? 0) / heads)) : spread(own).map((x) => 0.92 * x);
    put(own, xs, height(0));
    put(others, others.length === 1 && others[0]?.kind === "mlp" ? [1] : spread(others), height(0.3));
  });
  put(outputs, spread(outputs), 1);
  return placed;
}
