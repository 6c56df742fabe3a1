/** Five steps, each made of real commands. */

import type { ReactNode } from "react";

import { tourSteps } from "./commands/tour";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function Tour(): ReactNode {
  const { tourStep, loaded, connection, busy, status } = useFields(
    "status",
    "tourStep",
    "loaded",
    "connection",
    "busy",
  );
  if (tourStep === null || connection !== "open" || !status?.model || status.model.task === "classify") return null;
  const steps = tourSteps({ loaded });
  const step = steps[tourStep - 1];
  return (
    <div className="tour row" role="region" aria-label="Tour">
      <span className="grow">
        {step ? (
          <>
            <b>
              {tourStep} of {steps.length}.
            </b>{" "}
            {step.text}
          </>
        ) : (
          "New here? Five steps take you from the whole model to switching off one head."
        )}
      </span>
      {tourStep < steps.length && (
        <Action line={`tour ${tourStep + 1}`} className="primary" disabled={busy !== null}>
          {step ? "Next" : "Take the tour"}
        </Action>
      )}
      <Action line="tour off">{tourStep < steps.length ? "Dismiss" : "Done"}</Action>
    </div>
  );
}
