/** What the colours mean, and the controls that change them. */

import { type ReactNode, useEffect, useRef } from "react";

import { PALETTE_NAMES } from "../picture/palettes";
import type { Scale } from "../picture/scale";
import { quantityOf } from "../state/select";
import { click, NumberField } from "../ui/controls";
import { useFields } from "../ui/useFields";
import { paintColourBar, TICKS, tickText } from "./colourBar";
import { scalesOf } from "./legends";

export function ColourBar({ scale }: { scale: Scale }): ReactNode {
  const canvas = useRef<HTMLCanvasElement>(null);
  useEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (context) paintColourBar(context, scale, 0, 0, 256, 1);
  }, [scale]);
  return (
    <figure className="colour-bar" data-low={scale.low} data-high={scale.high} data-mapping={scale.mapping}>
      <figcaption>
        {scale.quantity} <span className="faint">{scale.units}</span>
      </figcaption>
      <canvas ref={canvas} width={256} height={1} />
      <div className="ticks">
        {TICKS.map((place) => (
          <span key={place}>{tickText(scale, place)}</span>
        ))}
      </div>
    </figure>
  );
}

export function Legend(): ReactNode {
  const state = useFields("loaded", "view", "display", "details");
  const { display, view } = state;
  const scales = scalesOf(state);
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
            {state.details.difference ? "no match" : "masked"}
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
        </label>
        <NumberField label="contrast" value={display.contrast} step={0.1} command={(value) => `contrast ${value}`} />
        <NumberField
          label="threshold"
          value={display.thresholds[quantityOf(view)]}
          step={view.level === 1 ? 1 : 0.05}
          command={(value) => `threshold ${value}`}
        />
      </div>
    </div>
  );
}
