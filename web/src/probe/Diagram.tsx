/** A circuit: heads and MLPs by layer, from the embedding up to the logits, and the edges between them. */

import { type MouseEvent, type ReactNode, useMemo, useState } from "react";

import { css } from "../picture/palettes";
import { spanText } from "../picture/results/cells";
import { circuitOf, type Edge, type Node, openingSize, places, touches } from "../picture/results/circuit";
import { metricName } from "../picture/results/quantities";
import { colourOf, type Scale } from "../picture/scale";
import { plural, signed } from "../picture/text";
import type { Shown } from "../state/probe/select";
import { ColourBar } from "../ui/ColourBar";
import { click } from "../ui/controls";
import { pageZoom } from "../ui/pageZoom";
import { useFields } from "../ui/useFields";
import { useSize } from "../ui/useSize";
import { useTooltip } from "./useTooltip";

const [SIDE, END, NODE_HEIGHT, ROW_REM] = [34, 12, 15, 1.45];
const DASHES: Record<string, string> = { q: "7 3", k: "2 3" };
/** Where on a head's box each input arrives. */
const PORTS: Record<string, number> = { q: -8, v: 8 };
/** Most edges are far weaker than the strongest, and would be black on a straight scale. */
const CONTRAST = 0.45;

export function useCircuit({ result, entry }: Shown): ReturnType<typeof circuitOf> {
  const size = entry.look.size;
  return useMemo(() => circuitOf(result, size ?? openingSize(result)), [result, size]);
}

function edgeTip({ name, score, low, high }: Edge): string[] {
  const interval = spanText(low, high, 4);
  return [name, `score ${signed(score, 5)}`, ...(interval ? [`95% interval ${interval}`] : [])];
}

function nodeTip(node: Node, edges: Edge[]): string[] {
  const count = (side: (edge: Edge) => boolean) => plural(edges.filter(side).length, "edge");
  return [node.name, `${count((edge) => edge.to.includes(node))} in, ${count((edge) => edge.from === node)} out`];
}

function DiagramLegend({ scale, drawn, count }: { scale: Scale; drawn: number; count: number }): ReactNode {
  return (
    <div className="legend">
      <ColourBar scale={scale} />
      <div className="marks wrap faint">
        {[
          ["q", "into Q"],
          ["k", "into K"],
          ["v", "into V, an MLP or the logits"],
        ].map(([input = "", meaning]) => (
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

export function Diagram({ shown }: { shown: Shown }): ReactNode {
  const { result, entry } = shown;
  const { count, edges } = useCircuit(shown);
  const { palette, contrast } = useFields("display").display;
  const [measure, outerWidth, outerHeight] = useSize();
  const [tooltip, point] = useTooltip();
  const [hovered, setHovered] = useState<string | null>(null);
  const [width, height] = [outerWidth / pageZoom(), outerHeight / pageZoom()];
  const placed = useMemo(() => places(result.facts.nodes, edges), [result, edges]);
  const most = Math.abs(edges[0]?.score ?? 1) || 1;
  const scale = useMemo<Scale>(
    () => ({
      quantity: "edge score",
      units: `its part in the ${metricName(result)}`,
      mapping: "signed",
      low: -most,
      high: most,
      palette,
      contrast: contrast * CONTRAST,
      threshold: 0,
    }),
    [result, most, palette, contrast],
  );
  const at = (node: Node) => {
    const [x = 0, y = 0] = placed.get(node) ?? [];
    return [SIDE + x * (width - 2 * SIDE), height - END - y * (height - 2 * END)] as const;
  };
  const focus = [hovered, entry.look.picked].find((name) => edges.some((edge) => touches(edge, name))) ?? null;
  const lit = edges.filter((edge) => !focus || touches(edge, focus));
  const near = new Set(lit.flatMap((edge) => [edge.from, ...edge.to]));
  const handlers = (name: string, tip: () => string[]) => ({
    "data-name": name,
    onClick: () => click(`cell ${name}`),
    onMouseEnter: (event: MouseEvent) => (setHovered(name), point(event, tip())),
    onMouseLeave: (event: MouseEvent) => (setHovered(null), point(event, null)),
  });
  const path = ({ from, to, input }: Edge) =>
    to
      .map((node) => {
        const [[x0, y0], [x, y]] = [at(from), at(node)];
        const [x1, top, foot] = [x + (PORTS[input] ?? 0), y0 - NODE_HEIGHT / 2, y + NODE_HEIGHT / 2];
        // An edge that passes straight over other nodes would seem to end at them, so it bows.
        const bow =
          Math.abs(x1 - x0) < 20 ? Math.min(60, Math.max(0, top - foot - 30) * 0.3) * (x0 > width / 2 ? -1 : 1) : 0;
        return `M${x0} ${top}C${x0 + bow} ${(top + foot) / 2} ${x1 + bow} ${(top + foot) / 2} ${x1} ${foot}`;
      })
      .join("");
  const rows = new Set([...placed.keys()].map((node) => node.layer)).size + 2;
  return (
    <div className="figure" data-form="circuit">
      <div className="plot">
        <div className="diagram" ref={measure} style={{ minHeight: `${rows * ROW_REM}rem` }}>
          {!count && <p className="faint">This circuit has no edges. Choose a larger one on the curve.</p>}
          {count > 0 && width > 0 && (
            <svg viewBox={`0 0 ${width} ${height}`} role="img" aria-label={`Circuit of ${plural(count, "edge")}`}>
              {edges.toReversed().map((edge) => (
                <g
                  key={edge.name}
                  className={!focus || touches(edge, focus) ? "edge" : "edge dim"}
                  {...handlers(edge.name, () => edgeTip(edge))}
                >
                  <path className="reach" d={path(edge)} />
                  <path
                    d={path(edge)}
                    stroke={css(colourOf(scale, edge.score))}
                    strokeWidth={0.5 + 3.5 * Math.sqrt(Math.abs(edge.score) / most)}
                    strokeDasharray={DASHES[edge.input]}
                  />
                </g>
              ))}
              {[...placed.keys()].map((node) => (
                <g
                  key={node.name}
                  className={[
                    "node",
                    node.kind,
                    !near.has(node) && "dim",
                    node.name === entry.look.picked && "selected",
                  ]
                    .filter(Boolean)
                    .join(" ")}
                  transform={`translate(${at(node).join(" ")})`}
                  onDoubleClick={() => node.layer !== null && click(`explore ${node.name}`)}
                  {...handlers(node.name, () => nodeTip(node, edges))}
                >
                  <rect
                    x={-4 - node.name.length * 3.3}
                    y={-NODE_HEIGHT / 2}
                    width={8 + node.name.length * 6.6}
                    height={NODE_HEIGHT}
                    rx={node.kind === "head" ? 7 : 2}
                  />
                  <text>{node.name}</text>
                </g>
              ))}
            </svg>
          )}
          {tooltip}
        </div>
      </div>
      <DiagramLegend scale={scale} drawn={edges.length} count={count} />
    </div>
  );
}
