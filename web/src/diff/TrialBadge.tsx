/** In the other workspaces: that the current model is a repaired one, which exists only in memory. */

import type { ReactNode } from "react";

import { heldAs, shortName } from "../shell/state/sources";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function TrialBadge(): ReactNode {
  const state = useFields("workspace", "status", "diff");
  const derived = heldAs(state, state.status?.model?.fingerprint)?.derived;
  if (state.workspace === "diff" || !derived?.repair) return null;
  const [own, name] = [state.diff.repairs.find(({ job }) => job.id === derived.repair), shortName(derived.parent.name)];
  return (
    <div className="banner preview" role="status" aria-label="Repaired model">
      <span className="chip">Repaired</span>
      <span>
        New prompts go to {name} with {own ? `repair ${own.number}` : "a repair"}.
      </span>
      {own && <Action line={`diff repair ${own.number}`}>Back to its report</Action>}
      <Action line={`load ${derived.parent.handle}`}>Use it without</Action>
    </div>
  );
}
