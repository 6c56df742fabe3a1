/** A circuit's edges at a chosen size, and where its nodes stand. */

import { type Facts, type Result, valuesOf } from "./result";

export type Node = Facts["nodes"][number];

export interface Edge {
  name: string;
  from: Node;
  /** Several where heads share a K or V. */
  to: Node[];
  input: string;
  score: number;
  low: number;
  high: number;
}

export const MOST_DRAWN = 500;
const READABLE = 200;

function edgeOf(result: Result, index: number): Edge[] {
  const at = (name: string) => valuesOf(result, name)[index] ?? NaN;
  const { nodes, inputs } = result.facts;
  const [from, input] = [nodes[at("source")], inputs[at("input")]];
  if (!from || !input) return [];
  const to = input.nodes.flatMap((node) => nodes[node] ?? []);
  const numbers = { score: at("score"), low: at("score_low"), high: at("score_high") };
  return [{ name: `${from.name}->${input.name}`, from, to, input: input.kind, ...numbers }];
}

/** The largest circuit of at most `size` edges: how many it has, and the strongest of them, strongest first. */
export function circuitOf(result: Result, size: number): { count: number; edges: Edge[] } {
  const [joins, score] = [valuesOf(result, "joins"), valuesOf(result, "score")];
  const kept = [...valuesOf(result, "order").filter((edge) => (joins[edge] ?? Infinity) <= size)];
  kept.sort((a, b) => Math.abs(score[b] ?? 0) - Math.abs(score[a] ?? 0));
  return { count: kept.length, edges: kept.slice(0, MOST_DRAWN).flatMap((edge) => edgeOf(result, edge)) };
}

export const edgesIn = ({ facts }: Result): number => facts.n_edges ?? 0;

/** The smallest measured circuit that keeps half of the behaviour; or, if that is too large to read, the largest that isn't. */
export function openingSize(result: Result): number {
  const faithfulness = valuesOf(result, "faithfulness");
  const readable = [...valuesOf(result, "size")].filter((size) => size <= READABLE);
  const chosen = readable.find((size, index) => size > 0 && (faithfulness[index] ?? 0) >= 0.5) ?? readable.at(-1);
  return chosen || Math.min(READABLE, edgesIn(result));
}

/** Null unless a circuit of just this many edges was run. */
export function faithfulnessAt(result: Result, count: number): { value: number; low: number; high: number } | null {
  const index = valuesOf(result, "size").indexOf(count);
  const [value = NaN, low = NaN, high = NaN] = ["", "_low", "_high"].map(
    (end) => valuesOf(result, `faithfulness${end}`)[index],
  );
  return Number.isNaN(value) ? null : { value, low, high };
}

export const touches = (edge: Edge, name: string | null): boolean =>
  edge.name === name || edge.from.name === name || edge.to.some((node) => node.name === name);

const FIXED_COLUMNS = 16;

/** From 0 to 1, with the embedding at the bottom and MLPs at the right. A head keeps its column, if there are few. */
export function places(all: Node[], edges: Edge[]): Map<Node, [x: number, y: number]> {
  const used = new Set(edges.flatMap((edge) => [edge.from, ...edge.to]));
  const nodes = all.filter((node) => used.has(node));
  const layers = [...new Set(nodes.flatMap((node) => node.layer ?? []))];
  const heads = 1 + Math.max(0, ...all.map((node) => node.head ?? 0));
  const height = (row: number) => (row + 1) / (layers.length + 1.3);
  return new Map(
    nodes.map((node): [Node, [number, number]] => {
      if (node.layer === null) return [node, [0.5, node.kind === "embed" ? 0 : 1]];
      const row = layers.indexOf(node.layer);
      if (node.head === null) return [node, [1, height(row + 0.3)]];
      const beside = nodes.filter((other) => other.layer === node.layer && other.head !== null);
      const x = heads <= FIXED_COLUMNS ? node.head / heads : (0.92 * (beside.indexOf(node) + 0.5)) / beside.length;
      return [node, [x, height(row)]];
    }),
  );
}
