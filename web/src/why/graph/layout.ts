/** Where the graph's nodes stand: tokens across and layers up, in a grid, so that no label can cover another. */

import { type Graph, type GraphEdge, type GraphNode, groupBy, TOKEN_LEVEL } from "./graph";

export const NODE_HEIGHT = 19;
export const CHARACTER = 6.65;
export const NODE_CHARACTERS = 15;
export const TOKEN_CHARACTERS = 12;
export const AXIS = 34;
const PADDING = 10;
const GAP = 6;
const PITCH = [25, 52] as const;
const FOOT = 18;
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

export interface Placed extends GraphNode {
  /** Of its middle. */
  x: number;
  y: number;
  width: number;
}

export interface Layout {
  nodes: Placed[];
  edges: GraphEdge[];
  columns: { position: number; left: number; width: number }[];
  /** The lowest row of each layer, and the line under it. */
  rows: { layer: number; y: number; floor: number }[];
  width: number;
  height: number;
}

const widthOf = ({ kind, gist }: GraphNode): number =>
  PADDING +
  CHARACTER * (kind === "token" ? Math.min(TOKEN_CHARACTERS, Math.max(2, [...gist].length)) : NODE_CHARACTERS);

const ascending = (values: number[]): number[] => [...new Set(values)].sort((a, b) => a - b);

/** With at most `across` nodes side by side in a cell. It spreads out to fill the room, and may need more. */
function arrange({ nodes, edges }: Graph, across: number, room: number, headroom: number): Layout {
  const strongestFirst = nodes.toSorted((a, b) => Math.abs(b.score) - Math.abs(a.score));
  const cells = [...groupBy(strongestFirst, ({ level, position }) => `${level} ${position}`).values()];
  const lines = cells.flatMap((cell) =>
    [...groupBy(cell, (_, at) => Math.floor(at / across))].map(([line, members]) => {
      const { level, position } = members[0] as GraphNode;
      return { level, position, line, members, width: members.reduce((sum, each) => sum + widthOf(each) + GAP, 0) };
    }),
  );
  const rows = ascending(nodes.map(({ level }) => level)).flatMap((level) =>
    ascending(lines.filter((each) => each.level === level).map(({ line }) => line)).map((line) => ({ level, line })),
  );
  const needs = ascending(nodes.map(({ position }) => position)).map((position) => ({
    position,
    width: Math.max(...lines.filter((each) => each.position === position).map(({ width }) => width)),
  }));
  const spare = Math.max(0, room - AXIS - needs.reduce((sum, { width }) => sum + width, 0));
  let edge = AXIS;
  const columns = needs.map(({ position, width }) => {
    const left = edge;
    edge += width + (spare * lines.filter((each) => each.position === position).length) / lines.length;
    return { position, left, width: edge - left };
  });
  const pitch = Math.min(PITCH[1], Math.max(PITCH[0], (headroom - FOOT) / rows.length));
  const yOf = (row: number) => (rows.length - row - 0.5) * pitch;
  const placed = lines.flatMap(({ level, position, line, members, width }) => {
    const column = columns.find((each) => each.position === position) ?? { left: 0, width: 0 };
    const row = rows.findIndex((each) => each.level === level && each.line === line);
    // Lines are staggered across their column, or each would hide the edges of those above and below it.
    const shift = level === TOKEN_LEVEL || level === Infinity ? 0.5 : (row * GOLDEN_RATIO) % 1;
    const y = yOf(row);
    let left = column.left + shift * (column.width - width) + GAP / 2;
    return members.map((node) => {
      const x = left + widthOf(node) / 2;
      left += widthOf(node) + GAP;
      return { ...node, x, y, width: widthOf(node) };
    });
  });
  const layers = rows.map(({ level }) =>
    level > TOKEN_LEVEL + 0.5 && level < Infinity ? Math.floor(level / 2) : null,
  );
  const labelled = layers.flatMap((layer, row) =>
    layer === null || layer === layers[row - 1] ? [] : { layer, y: yOf(row), floor: yOf(row - 0.5) },
  );
  return { nodes: placed, edges, columns, rows: labelled, width: edge, height: rows.length * pitch + FOOT };
}

/** How much it must shrink to fit. A height of 0 is no limit. */
export const fitOf = (layout: Layout, width: number, height: number): number =>
  Math.min(1, width / layout.width, height ? height / layout.height : 1);

export function layoutOf(graph: Graph, width: number, height: number): Layout {
  const tried = [6, 4, 3, 2, 1].map((across) => arrange(graph, across, width, height));
  return tried.reduce((best, next) => (fitOf(next, width, height) > fitOf(best, width, height) + 0.02 ? next : best));
}

const DIRECTIONS: Record<string, [number, number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** The node that an arrow key leads to. With none selected, it starts at the answer. */
export function neighbourOf({ nodes }: Layout, key: string | null, arrow: string): Placed | undefined {
  const from = nodes.find((node) => node.key === key || node.parts.includes(key ?? ""));
  const [dx = 0, dy = 0] = DIRECTIONS[arrow] ?? [];
  if (!from) return nodes.reduce((a, b) => (b.y < a.y ? b : a));
  const along = ({ x, y }: Placed) => (x - from.x) * dx + (y - from.y) * dy;
  const aside = ({ x, y }: Placed) => Math.abs((x - from.x) * dy) + Math.abs((y - from.y) * dx);
  // Up and down go to the very next row, so that every node can be reached.
  const distance = (node: Placed) => (dy ? 1e3 * along(node) + aside(node) : along(node) + 1e2 * aside(node));
  return nodes.filter((node) => along(node) > 1).sort((a, b) => distance(a) - distance(b))[0];
}
