/** The edits on the run, and what can be done with them. */

import type { ReactNode } from "react";

import { BakeIn } from "../../diff/BakeIn";
import { describeEdit } from "../state/editing";
import { currentRun } from "../state/select";
import { Action } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";

export function Edits(): ReactNode {
  const run = useSelect(currentRun);
  const { compare, connection, loaded } = useFields("compare", "connection", "loaded");
  if (!run?.edits.length) return null;
  return (
    <section aria-label="Edits">
      <header>
        <h2>Edits</h2>
        {run.baseline && (
          <Action line={compare === "unedited" ? "compare off" : "compare unedited"} pressed={compare === "unedited"}>
            Show change
          </Action>
        )}
        <BakeIn />
        {connection !== "replay" && (
          <Action line="undo" hint="U">
            Undo
          </Action>
        )}
      </header>
      <ol className="edits">
        {run.edits.map((edit, index) => (
          <li key={index}>{describeEdit(edit, loaded?.info.n_positions)}</li>
        ))}
      </ol>
    </section>
  );
}
