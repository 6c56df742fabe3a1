/** Where removed layers lie. A click puts one back. */

import type { ReactNode } from "react";

import type { Bench } from "./state/types";
import { Do } from "./input";
import { type Box, type Layout, type Slab, trayCell } from "./picture/layout";

export const styleOf = ({ x, y, width, height }: Box) => ({ left: x, top: y, width, height });

export function Tray({ bench, layout, armed }: { bench: Bench; layout: Layout; armed: boolean }): ReactNode {
  const { plan, held } = bench;
  const hint = held ? (armed ? "" : "Carry it here") : plan.drop.length ? "" : "Drag a layer here to remove it";
  return (
    <div role="group" aria-label="Tray">
      <div className="tray" data-armed={armed} data-waiting={held !== null} style={styleOf(layout.tray)}>
        <div className="row">
          <h2>Tray</h2>
          <span className="faint grow clip">{plan.drop.length > 0 && "click a layer to restore it"}</span>
          {plan.drop.length > 1 && (
            <Do line="prune restore all" className="small">
              Restore all
            </Do>
          )}
        </div>
        {!plan.drop.length && <p className="faint">{hint}</p>}
      </div>
      {plan.drop.map((layer, index) => (
        <div key={layer} className="tray-cell" style={styleOf(trayCell(layout, index, plan.drop.length))}>
          <Do line={`prune restore ${layer}`} label={`Restore layer ${layer}`} disabled={held !== null}>
            <span>{layer}</span>
          </Do>
        </div>
      ))}
    </div>
  );
}

/** Under the held layer: what letting go would do. */
export function HeldTag({
  bench,
  slab,
  armed,
  pointed,
}: {
  bench: Bench;
  slab: Slab;
  armed: boolean;
  pointed: boolean;
}): ReactNode {
  const advice = !pointed ? "Enter drops it, Esc puts it back" : armed ? "let go to remove it" : "carry it to the tray";
  return (
    <p className="held-tag" role="status" style={{ left: slab.x + slab.width / 2, top: slab.y + slab.height }}>
      <b>Layer {bench.held?.layer}</b> · {advice}
    </p>
  );
}
