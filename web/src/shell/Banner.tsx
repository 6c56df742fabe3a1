/** One line over a workspace that is already showing something: a lost connection, a download, or a refusal. */

import type { ReactNode } from "react";

import { shownPlace } from "../chat/state/select";
import { shownEntry } from "../probe/state/select";
import { setState } from "./state/store";
import { Action } from "./widgets/controls";
import { Progress } from "./Placeholder";
import { useFields, useSelect } from "./widgets/useFields";

export function Banner(): ReactNode {
  const { connection, sourceProblem, status, notice, loaded, workspace } = useFields(
    "workspace",
    "connection",
    "sourceProblem",
    "status",
    "notice",
    "loaded",
  );
  const replyModel = useSelect((state) => shownPlace(state)?.reply.model);
  const resultModel = useSelect((state) => shownEntry(state)?.model);
  // Probe shows a method's refusal itself, with its line breaks.
  const shownBelow = useSelect((state) => state.workspace === "probe" && state.refusal === state.notice);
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
  const { model } = loaded.info;
  const [noun, id] = {
    explore: ["run", model.id],
    chat: ["reply", replyModel],
    probe: ["result", resultModel],
    prune: [],
  }[workspace];
  const same = workspace === "explore" ? status?.model?.fingerprint === model.fingerprint : status?.model?.id === id;
  if (!status || !id || same) return null;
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
