/** A circuit's faithfulness curve, on which its size is chosen, and its strongest edges. */

import type { ReactNode } from "react";

import { spanText } from "../results/cells";
import { edgesIn, faithfulnessAt, touches } from "../results/circuit";
import { partOfNode } from "../results/parts";
import { type Result, valuesOf } from "../results/result";
import { number, percent, plural, signed } from "../../charts/text";
import type { Shown } from "../state/select";
import { Action, NumberField } from "../../shell/widgets/controls";
import { Curve, type Point } from "../pictures/Curve";
import { useCircuit } from "../pictures/Diagram";
import { Leads } from "./Leads";

const LISTED = 12;

function curveOf(result: Result, count: number): Point[] {
  const sizes = [...valuesOf(result, "size")];
  // No edges has no place on a log axis, so it stands a step to the left of the smallest circuit.
  const origin = (sizes.find((size) => size > 0) ?? 1) / 2;
  return sizes.map((size) => {
    const { value = NaN, low, high } = faithfulnessAt(result, size) ?? {};
    const tip = [
      `${plural(size, "edge")}, ${percent(size / edgesIn(result))}`,
      `faithfulness ${number(value)} ${spanText(low, high)}`,
    ];
    return {
      x: Math.log(size || origin),
      label: String(size),
      value,
      low,
      high,
      tip,
      line: `circuit ${size}`,
      selected: size === count,
    };
  });
}

function testedOn({ facts: { held_out, n_chosen_on, n_tested_on } }: Result): string {
  if (n_tested_on === null) return "";
  return held_out
    ? `Chosen on ${plural(n_chosen_on ?? 0, "pair")}, and tested on ${plural(n_tested_on, "other")}.`
    : `Tested on the ${plural(n_tested_on, "pair")} that chose the edges, which flatters it.`;
}

export function CircuitPanel({ shown }: { shown: Shown }): ReactNode {
  const { result, entry, outcome } = shown;
  const { count, edges } = useCircuit(shown);
  const found = faithfulnessAt(result, count);
  const picked = edges.some((edge) => touches(edge, entry.look.picked)) ? entry.look.picked : null;
  const node = result.facts.nodes.find(({ name }) => name === picked);
  const unmeasured = outcome.final ? "not measured" : "being measured";
  return (
    <>
      <section aria-label="Faithfulness">
        <header>
          <h2>
            Faithfulness <span className="mono accent">{found && number(found.value, 3)}</span>{" "}
            <span className="faint mono">{found ? spanText(found.low, found.high, 2) : unmeasured}</span>
          </h2>
          <NumberField label="edges" value={count} step={10} command={(size) => `circuit ${size || '""'}`} />
        </header>
        <Curve
          points={curveOf(result, count)}
          across="edges, on a log scale; click a point"
          up="0 is the corrupt run, 1 the clean"
          rules={[0, 1]}
        />
        <p className="faint">
          {percent(count / edgesIn(result))} of {edgesIn(result).toLocaleString("en")} edges.{" "}
          {entry.ending === "done" && testedOn(result)}
        </p>
      </section>
      <section aria-label="Edges" className="ranked">
        <header>
          <h2 className={picked ? "accent" : undefined}>{picked ?? "Strongest edges"}</h2>
          {node && <Leads part={partOfNode(node)} words={node.name} name={node.name} />}
          {picked && (
            <Action line="cell off" hint="Esc" label="Deselect" className="small">
              ✕
            </Action>
          )}
        </header>
        <ol>
          {edges
            .filter((edge) => !picked || touches(edge, picked))
            .slice(0, LISTED)
            .map(({ name, from, score, low, high }) => (
              <li key={name} className="row">
                <Action line={`cell ${name}`} className="link grow">
                  <span className="grow clip">{name.replace("->", " → ")}</span>
                  <span>{signed(score, 3)}</span>
                  <span className="faint">{spanText(low, high, 2)}</span>
                </Action>
                <Action line={`cell ${from.name}`} className="small">
                  {from.name}
                </Action>
              </li>
            ))}
        </ol>
      </section>
    </>
  );
}
