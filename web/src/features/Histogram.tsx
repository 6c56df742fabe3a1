/** How often a unit takes each value. Counts are on a log scale, since the rare large values are the telling ones. */

import type { ReactNode } from "react";

import { css, INK } from "../charts/palettes";
import { colourOf, type Scale } from "../charts/scale";
import { range } from "../charts/statistics";
import { number } from "../charts/text";
import { count } from "./units";
import type { UnitHistogram } from "../api/messages.generated";

const [WIDTH, LEFT, TOP, HEIGHT] = [320, 40, 6, 52];
const BASE = TOP + HEIGHT;
/** In powers of ten, so that a count of one still has a bar. */
const FLOOR = -0.3;
const ANCHORS = ["start", "middle", "end"] as const;

export function Histogram({ histogram, scale }: { histogram: UnitHistogram; scale: Scale }): ReactNode {
  const { edges, counts, below, above } = histogram;
  const [low, high] = [edges[0], edges.at(-1)];
  if (low === undefined || high === undefined || !counts.length || low === high) return null;
  const powers = Math.max(1, Math.ceil(Math.log10(Math.max(1, ...counts))));
  const x = (value: number) => LEFT + ((value - low) / (high - low)) * (WIDTH - LEFT);
  const y = (n: number) => BASE - ((Math.log10(n) - FLOOR) / (powers - FLOOR)) * HEIGHT;
  const middle = x(0) > LEFT + 48 && x(0) < WIDTH - 48 ? 0 : (low + high) / 2;
  const beyond = [below && `${count(below)} lower`, above && `${count(above)} higher`].filter(Boolean).join(", ");
  const bars = counts.map((n, bin) => {
    const [from = 0, to = 0] = edges.slice(bin);
    const box = { x: x(from), y: y(n), width: x(to) - x(from), height: BASE - y(n) };
    return n ? (
      <rect key={bin} {...box} fill={css(colourOf(scale, (from + to) / 2))} stroke={INK.faint} strokeWidth={0.5}>
        <title>{`${number(from, 3)} to ${number(to, 3)}: ${count(n)} tokens`}</title>
      </rect>
    ) : null;
  });
  return (
    <svg className="unit-histogram" viewBox={`0 0 ${WIDTH} ${BASE + 28}`} role="img" aria-label="Histogram">
      {range(0, powers + 1)
        .filter((power) => powers < 5 || power % 2 === 0)
        .map((power) => (
          <g key={power}>
            <line x1={LEFT} x2={WIDTH} y1={y(10 ** power)} y2={y(10 ** power)} stroke={INK.line} strokeWidth={0.5} />
            <text x={LEFT - 4} y={y(10 ** power) + 3} textAnchor="end">
              {power < 3 ? 10 ** power : power < 6 ? `${10 ** (power - 3)}k` : `${10 ** (power - 6)}M`}
            </text>
          </g>
        ))}
      <text transform={`translate(9 ${TOP + HEIGHT / 2}) rotate(-90)`} textAnchor="middle">
        tokens
      </text>
      {bars}
      {[low, middle, high].map((value, step) => (
        <text key={step} x={x(value)} y={BASE + 12} textAnchor={ANCHORS[step]}>
          {number(value, 3)}
        </text>
      ))}
      <text x={(LEFT + WIDTH) / 2} y={BASE + 25} textAnchor="middle">
        activation, without zeros{beyond && `; ${beyond}`}
      </text>
    </svg>
  );
}
