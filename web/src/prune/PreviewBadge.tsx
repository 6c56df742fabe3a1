/** In the other workspaces: whether what is on show, and what runs next, is the pruned model's. */

import type { ReactNode } from "react";

import { planOfRecording, planText, previewPlan, samePlan } from "./state/select";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Do } from "./input";

export function PreviewBadge(): ReactNode {
  const { workspace, steps } = useFields("workspace", "steps");
  const next = useSelect(previewPlan);
  const recording = useSelect(({ loaded, chat }) => (workspace === "chat" ? chat.shown : loaded?.info.id));
  const shown = workspace === "probe" ? null : planOfRecording(steps, recording);
  if (workspace === "prune" || (!next && !shown)) return null;
  const noun = workspace === "chat" ? "reply" : "run";
  const maker = shown ? `the model ${planText(shown)}` : "the whole model";
  const text =
    workspace === "probe"
      ? "Probe runs the whole model. Only Explore and Chat run the pruned one."
      : next && (!recording || samePlan(next, shown))
        ? `This is the model ${planText(next)}.`
        : `This ${noun} is by ${maker}. The next will be by the ${next ? `model ${planText(next)}` : "whole model"}.`;
  return (
    <div className="banner preview" role="status" aria-label="Pruned model">
      <span className="chip">Pruned</span>
      <span>{text}</span>
      <Do line="workspace prune">Back to Prune</Do>
      {(next || workspace === "explore") && <Do line="prune open off">Use the whole model</Do>}
    </div>
  );
}
