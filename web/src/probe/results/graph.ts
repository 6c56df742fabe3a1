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
  const edges = kept.slice(0, MOST_DRAWN).flatMap(edgeOf);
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

const FIXED_COLUMNS = 16;

/** From 0 to 1, with the input at the bottom and MLPs at the right. A head keeps its column, if there are few. */
export function places(graph: Graph): Map<GraphNode, [x: number, y: number]> {
  const nodes = nodesDrawn(graph);
  const layers = [...new Set(nodes.flatMap((node) => node.layer ?? []))].sort((a, b) => a - b);
  const heads = graph.nodes.reduce(
    (most, { kind, index }) => Math.max(most, kind === "head" ? (index ?? 0) + 1 : 1),
    1,
  );
  const columned = heads <= FIXED_COLUMNS && nodes.every(({ kind, position }) => kind !== "head" || position === null);
  const height = (row: number) => (row + 1) / (layers.length + 1.3);
  const heightOf = ({ kind, layer }: GraphNode) => {
    if (layer === null) return kind === "logits" ? 1 : 0;
    return height(layers.indexOf(layer) + (kind === "head" ? 0 : 0.3));
  };
  return new Map(
    nodes.map((node): [GraphNode, [number, number]] => {
      const y = heightOf(node);
      const row = nodes.filter((other) => heightOf(other) === y);
      const spread = (row.indexOf(node) + 0.5) / row.length;
      if (node.kind === "head") return [node, [columned ? (node.index ?? 0) / heads : 0.92 * spread, y]];
      return [node, [node.kind === "mlp" && row.length === 1 ? 1 : spread, y]];
    }),
  );
}
