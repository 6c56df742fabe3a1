/** An answer that hasn't arrived: how far it is, or why there is none. */

import type { ReactNode } from "react";

import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import type { Progress } from "./state/types";

export const Note = ({ title, children }: { title: string; children?: ReactNode }): ReactNode => (
  <div className="stage diff-note">
    <div className="placeholder" role="status">
      <h2>{title}</h2>
      {children}
    </div>
  </div>
);

interface Props {
  progress: Progress | undefined;
  doing: string;
  /** What its Stop button stops, if it has one. */
  stops?: string;
  /** The command that goes on after a stop or a failure. */
  again?: string | null;
}

export function Pending({ progress, doing, stops, again = "diff retry" }: Props): ReactNode {
  const { connection, status } = useFields("connection", "status");
  if (progress?.state === "done") return null;
  if (progress?.state === "failed" || progress?.state === "stopped") {
    const failed = progress.state === "failed";
    return (
      <div className={failed ? "failure problem" : "row"} role={failed ? "alert" : "status"}>
        {failed ? progress.problem : "Stopped."}{" "}
        {again && (
          <Action line={again} className="small">
            {failed ? "Try again" : "Go on"}
          </Action>
        )}
      </div>
    );
  }
  if (connection !== "open") return <p className="faint">Waiting for the server.</p>;
  if (!progress)
    return <p className="faint">{status?.loading ? "Waiting for the model." : "This needs both models."}</p>;
  return (
    <div className="awaited row" role="status">
      <span className="faint clip">{[`${doing}…`, progress.detail].filter(Boolean).join(" ")}</span>
      <progress value={progress.total && progress.done ? progress.done / progress.total : undefined} />
      {stops && (
        <Action line={`diff stop ${stops}`} className="small">
          Stop
        </Action>
      )}
    </div>
  );
}
