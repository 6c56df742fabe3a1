/** One line over a workspace that is already showing something: a lost connection, a download, or a refusal. */

import type { ReactNode } from "react";

import { setState } from "./state/store";
import { Action } from "./widgets/controls";
import { Progress } from "./Placeholder";
import { useFields, useSelect } from "./widgets/useFields";
import { workspaceNamed } from "./workspaces";

export function Banner(): ReactNode {
  const { connection, sourceProblem, status, notice, loaded, workspace } = useFields(
    "workspace",
    "connection",
    "sourceProblem",
    "status",
    "notice",
    "loaded",
  );
  const foreign = useSelect((state) => workspaceNamed(workspace).foreign?.(state));
  const shownBelow = useSelect((state) => workspaceNamed(workspace).showsNotice?.(state));
  if (notice && !shownBelow) {
    return (
      <div className="banner problem" role="alert">
        <span>{notice}</span>
        <button type="button" aria-label="Dismiss" onClick={() => setState({ notice: null })}>
          ✕
        </button>
      </div>
    );
  }
  if (!loaded) return null;
  if (connection === "lost" || connection === "refused") {
    return (
      <div className="banner problem" role="alert">
        {sourceProblem ?? "Disconnected. Reconnecting by itself; check that `rikugan serve` is running."}
      </div>
    );
  }
  if (status?.loading)
    return (
      <div className="banner" role="status">
        <Progress loading={status.loading} />
      </div>
    );
  if (!status || !foreign) return null;
  const { noun, model: id } = foreign;
  return (
    <div className="banner" role="status">
      <span>
        {status.model
          ? `This ${noun} was made by ${id}, which isn't loaded.`
          : `No model is loaded. This ${noun} can be explored, but not changed.`}
      </span>
      <Action line={`load ${JSON.stringify(id)}`}>Load {id.split("/").at(-1)}</Action>
    </div>
  );
}
