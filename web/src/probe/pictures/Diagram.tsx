/** A graph: its nodes by layer, from the input up to the logits, and the edges between them. */

import { type MouseEvent, type ReactNode, useEffect, useMemo, useRef, useState } from "react";

import { css } from "../../charts/palettes";
import { levelOf, spanText } from "../results/cells";
import { type Edge, type Graph, places, touches } from "../results/graph";
import type { GraphNode, Quantity } from "../../api/messages.generated";
import { colourOf, type Scale } from "../../charts/scale";
import { plural, signed } from "../../charts/text";
import { asWord } from "../state/request";
import type { Shown } from "../state/select";
import { ColourBar } from "../../shell/widgets/ColourBar";
import { click } from "../../shell/widgets/controls";
import { pageZoom } from "../../shell/widgets/pageZoom";
import { useFields } from "../../shell/widgets/useFields";
import { useSize } from "../../shell/widgets/useSize";
import { useTooltip } from "./useTooltip";

const [SIDE, END, NODE_HEIGHT, ROW_REM] = [34, 12, 15, 1.45];
const DASHES: Record<string, string> = { q: "7 3", k: "2 3" };
/** Where on a head's box each input arrives. */
const PORTS: Record<string, number> = { q: -8, v: 8 };
/** Most edges are far weaker than the strongest, and would be black on a straight scale. */
const CONTRAST = 0.45;

function edgeTip({ name, score, low, high }: Edge, weight: Quantity): string[] {
  const interval = spanText(low, high, 4);
  return [
    name,
    `${weight.title} ${signed(score, 5)}`,
    ...(interval ? [`${levelOf(weight)} interval ${interval}`] : []),
  ];
}

function nodeTip(node: GraphNode, edges: Edge[]): string[] {
  const count = (side: (edge: Edge) => boolean) => plural(edges.filter(side).length, "edge");
  return [node.name, `${count((edge) => edge.to.includes(node))} in, ${count((edge) => edge.from === node)} out`];
}

const INPUTS = [
  ["q", "into Q"],
  ["k", "into K"],
  ["v", "into V, an MLP or the logits"],
];

function DiagramLegend({ scale, graph: { edges, count } }: { scale: Scale; graph: Graph }): ReactNode {
  const [drawn, dashed] = [edges.length, edges.some(({ input }) => input in DASHES)];
  return (
    <div className="legend">
      <ColourBar scale={scale} />
      <div className="marks wrap faint">
        {(dashed ? INPUTS : []).map(([input = "", meaning]) => (
          <span key={input}>
            <svg className="stroke" viewBox="0 0 24 6">
              <path d="M0 3h24" strokeDasharray={DASHES[input]} />
            </svg>{" "}
            {meaning}
          </span>
        ))}
        {drawn < count && (
          <span>
            The strongest {drawn} of {count.toLocaleString("en")} edges are drawn.
          </span>
        )}
      </div>
    </div>
  );
}

type Place = (node: GraphNode) => readonly [x: number, y: number];

function pathOf({ from, to, input }: Edge, at: Place, width: number): string {
  const curves = to.map((node) => {
    const [[x0, y0], [x, y]] = [at(from), at(node)];
    const [x1, top, foot] = [x + (PORTS[input] ?? 0), y0 - NODE_HEIGHT / 2, y + NODE_HEIGHT / 2];
    // An edge that passes straight over other nodes would seem to end at them, so it bows.
    const bow =
      Math.abs(x1 - x0) < 20 ? Math.min(60, Math.max(0, top - foot - 30) * 0.3) * (x0 > width / 2 ? -1 : 1) : 0;
    return `M${x0} ${top}C${x0 + bow} ${(top + foot) / 2} ${x1 + bow} ${(top + foot) / 2} ${x1} ${foot}`;
  });
  return curves.join("");
}

const EdgeLine = ({ edge, path, scale }: { edge: Edge; path: string; scale: Scale }): ReactNode => (
  <>
    <path className="reach" d={path} />
    <path
      d={path}
      stroke={css(colourOf(scale, edge.score))}
      strokeWidth={0.5 + 3.5 * Math.sqrt(Math.abs(edge.score) / scale.high)}
      strokeDasharray={DASHES[edge.input]}
    />
  </>
);

const NodeBox = ({ node: { name, kind } }: { node: GraphNode }): ReactNode => (
  <>
    <rect
      x={-4 - name.length * 3.3}
      y={-NODE_HEIGHT / 2}
      width={8 + name.length * 6.6}
      height={NODE_HEIGHT}
      rx={kind === "head" ? 7 : 2}
    />
    <text>{name}</text>
  </>
);

interface GraphProps {
  graph: Graph;
  placed: ReturnType<typeof places>;
  picked: string | null;
  scale: Scale;
}

function Drawing({ graph: { edges, weight }, placed, picked, scale }: GraphProps): ReactNode {
  const [measure, outerWidth, outerHeight] = useSize();
  const [tooltip, point] = useTooltip();
  const [hovered, setHovered] = useState<string | null>(null);
  const [width, height] = [outerWidth / pageZoom(), outerHeight / pageZoom()];
  const at: Place = (node) => {
    const [x = 0, y = 0] = placed.get(node) ?? [];
    return [SIDE + x * (width - 2 * SIDE), height - END - y * (height - 2 * END)];
  };
  const focus = [hovered, picked].find((name) => edges.some((edge) => touches(edge, name))) ?? null;
  const lit = (edge: Edge) => !focus || touches(edge, focus);
  const near = new Set(edges.filter(lit).flatMap((edge) => [edge.from, ...edge.to]));
  const common = (kind: string, name: string, bright: boolean, tip: () => string[]) => ({
    className: [kind, !bright && "dim", name === picked && "selected"].filter(Boolean).join(" "),
    "data-name": name,
    onClick: () => click(`cell ${asWord(name)}`),
    onMouseEnter: (event: MouseEvent) => (setHovered(name), point(event, tip())),
    onMouseLeave: (event: MouseEvent) => (setHovered(null), point(event, null)),
  });
  const svg = useRef<SVGSVGElement>(null);
  useEffect(() => {
    svg.current?.querySelector(".node.selected")?.scrollIntoView({ block: "nearest" });
  }, [picked]);
  const heights = [...placed].flatMap(([{ kind, layer }, [, y]]) => (kind === "head" ? [{ layer, y }] : []));
  const wrapped = new Set(heights.map(({ y }) => y)).size - new Set(heights.map(({ layer }) => layer)).size;
  const rows = new Set([...placed.keys()].map((node) => node.layer)).size + wrapped + 2;
  return (
    <div className="diagram" ref={measure} style={{ minHeight: `${rows * ROW_REM}rem` }}>
      <svg
        ref={svg}
        viewBox={`0 0 ${width} ${height}`}
        role="img"
        aria-label={`Circuit of ${plural(edges.length, "edge")}`}
      >
        {edges.toReversed().map((edge) => (
          <g key={edge.name} {...common("edge", edge.name, lit(edge), () => edgeTip(edge, weight))}>
            <EdgeLine edge={edge} path={pathOf(edge, at, width)} scale={scale} />
          </g>
        ))}
        {[...placed.keys()].map((node) => (
          <g
            key={node.name}
            transform={`translate(${at(node).join(" ")})`}
            onDoubleClick={() => node.layer !== null && click(`explore ${asWord(node.name)}`)}
            {...common("node", node.name, near.has(node), () => nodeTip(node, edges))}
          >
            <NodeBox node={node} />
          </g>
        ))}
      </svg>
      {tooltip}
    </div>
  );
}

export function Diagram({ shown: { entry }, graph }: { shown: Shown; graph: Graph }): ReactNode {
  const { count, edges, weight } = graph;
  const { palette, contrast } = useFields("display").display;
  const placed = useMemo(() => places(graph), [graph]);
  const most = Math.abs(edges[0]?.score ?? 1) || 1;
  const scale: Scale = {
    quantity: weight.title,
    units: weight.units,
    mapping: "signed",
    low: -most,
    high: most,
    palette,
    contrast: contrast * CONTRAST,
    threshold: 0,
  };
  return (
    <div className="figure" data-quantity={weight.name} data-form="circuit">
      {!count && <p className="faint">This circuit has no edges. Choose a larger one.</p>}
      <div className="plot">
        <Drawing graph={graph} placed={placed} picked={entry.look.picked} scale={scale} />
      </div>
      <DiagramLegend scale={scale} graph={graph} />
    </div>
  );
}
