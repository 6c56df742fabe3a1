/** A finding that hasn't arrived: how far it is, or why it failed. */

import type { ReactNode } from "react";

import { findingOf } from "./state/select";
import type { Finding, Question } from "./state/types";
import type { SlowWork } from "./state/needs";
import { useSelect } from "../shell/widgets/useFields";
import { Do } from "./input";

export const useFinding = (question: Question | null): Finding | undefined =>
  useSelect((state) => (question ? findingOf(state, question) : undefined));

interface Props {
  finding: Finding | undefined;
  doing: string;
  /** What its Stop button stops, if it has one. */
  stops?: SlowWork;
}

export function Pending({ finding, doing, stops }: Props): ReactNode {
  const connected = useSelect((state) => state.connection === "open");
  if (finding?.state === "done") return null;
  if (finding?.state === "failed") {
    return (
      <div className="failure problem" role="alert">
        {finding.problem}{" "}
        <Do line="prune retry" className="small">
          Try again
        </Do>
      </div>
    );
  }
  if (!connected) return <p className="faint">Waiting for the server.</p>;
  return (
    <div className="awaited row" role="status">
      <span className="faint clip" title={finding?.detail}>
        {doing}…
      </span>
      <progress value={finding?.total && finding.done ? finding.done / finding.total : undefined} />
      {stops && (
        <Do line={`prune stop ${stops}`} className="small">
          Stop
        </Do>
      )}
    </div>
  );
}
