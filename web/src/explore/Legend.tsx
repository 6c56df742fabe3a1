/** What the colours mean, and the controls that change them. */

import type { ReactNode } from "react";

import { PALETTE_NAMES, paletteFor } from "../charts/palettes";
import { circuitOnShow, COLOURING_FIELDS, colouredBy, quantityOf } from "./state/colouring";
import { ColourBar } from "../shell/widgets/ColourBar";
import { click, NumberField } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import { CircuitKey } from "./scene/circuit/CircuitKey";
import { scalesOf } from "./legends";

export function Legend(): ReactNode {
  const state = useFields("loaded", "details", ...COLOURING_FIELDS);
  const { display, view } = state;
  const scales = scalesOf(state);
  const why = view.level === 1 && circuitOnShow(state);
  if (why)
    return (
      <div className="legend">
        {scales.map((scale) => (
          <ColourBar key={scale.quantity} scale={scale} />
        ))}
        <CircuitKey report={why.report} display={display} />
      </div>
    );
  // Level 3 draws weights, so a threshold in z-scores does nothing there.
  const inOtherUnits = view.level === 3 && view.block !== "mlp" && display.zScoredAttention;
  const overruled =
    !colouredBy(state) &&
    paletteFor(display.palette, true) !== paletteFor(display.palette, false) &&
    scales.every((scale) => scale.mapping === "signed") &&
    scales.length > 0;
  return (
    <div className="legend">
      {scales.map((scale) => (
        <ColourBar key={scale.quantity} scale={scale} />
      ))}
      <div className="legend-notes faint">
        <div>{scales.flatMap((scale) => scale.note ?? []).join("; ")}</div>
        <div className="marks">
          <span>
            <i className="mark clipped" />
            clipped
          </span>
          <span>
            <i className="mark masked" />
            {state.compare !== null ? "no match" : colouredBy(state) ? "no score" : "masked"}
          </span>
          <span>
            <i className="mark nan" />
            NaN
          </span>
        </div>
      </div>
      <div className="legend-controls">
        <label>
          palette
          <select value={display.palette} onChange={(event) => click(`palette ${event.target.value}`)}>
            {PALETTE_NAMES.map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
          {overruled && <span className="faint">signed values diverge</span>}
        </label>
        <NumberField label="contrast" value={display.contrast} step={0.1} command={(value) => `contrast ${value}`} />
        {!inOtherUnits && (
          <NumberField
            label="threshold"
            value={display.thresholds[quantityOf(state)]}
            step={view.level === 1 && !colouredBy(state) ? 1 : 0.05}
            command={(value) => `threshold ${value}`}
          />
        )}
      </div>
    </div>
  );
}
