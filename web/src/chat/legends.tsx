/** What the cloud's and the trace's marks mean. */

import type { ReactNode } from "react";

import { FAINTEST, LINGER } from "./picture/cloud";
import type { Scale } from "../charts/scale";
import type { Display } from "../explore/state/types";
import { ColourBar } from "../shell/widgets/ColourBar";
import { useFields } from "../shell/widgets/useFields";

/** In per cent, and the same for every word and lens, so that traces can be compared. */
export const traceScale = ({ palette }: Display): Scale => ({
  quantity: "Raw probability",
  units: "%, log scale",
  low: 0.01,
  high: 100,
  mapping: "log",
  palette,
  contrast: 1,
  threshold: 0,
});

export function CloudLegend(): ReactNode {
  const { damping } = useFields("chat").chat;
  return (
    <div className="legend cloud-legend faint">
      <span className="word reading">reading</span>
      <span className="word generating">generating</span>
      <span>
        <span className="word echo">echo</span> already in the text
      </span>
      <span className="grow clip">
        Size: {damping ? "probability, damped for a layer's habitual words" : "raw probability"}, from {FAINTEST * 100}
        %. Words fade over {LINGER} tokens.
      </span>
    </div>
  );
}

export function TraceLegend(): ReactNode {
  const { display } = useFields("display");
  return (
    <div className="legend trace-legend">
      <ColourBar scale={traceScale(display)} />
      <div className="legend-notes faint">
        <div>
          <i className="mark masked" /> not among the listed words
        </div>
        <div>▾ where it is said</div>
      </div>
    </div>
  );
}
