/** Five steps, each made of real commands. */

import type { ReactNode } from "react";

import { TOUR } from "./commands/tour";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function Tour(): ReactNode {
  const { tourStep, connection, busy, status } = useFields("status", "tourStep", "connection", "busy");
  if (tourStep === null || connection !== "open" || !status?.model?.traits.generates) return null;
  if (status.model.layers[0]?.role) return null; // its example is a text to continue
  const step = TOUR[tourStep - 1];
  return (
    <div className="tour row" role="region" aria-label="Tour">
      <span className="grow">
        {step ? (
          <>
            <b>
              {tourStep} of {TOUR.length}.
            </b>{" "}
            {step.text}
          </>
        ) : (
          "New here? Five steps take you from an answer to the few parts that caused it."
        )}
      </span>
      {tourStep < TOUR.length && (
        <Action line={`tour ${tourStep + 1}`} className="primary" disabled={busy !== null}>
          {step ? "Next" : "Take the tour"}
        </Action>
      )}
      <Action line="tour off">{tourStep < TOUR.length ? "Dismiss" : "Done"}</Action>
    </div>
  );
}
