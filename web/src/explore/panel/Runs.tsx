/** This tab's runs, the latest first. The list folds to one line while the inspector needs the room. */

import { memo, type ReactNode, useState } from "react";

import { quote, shorten } from "../../charts/text";
import { Action, click } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";
import { describeEdit } from "../state/editing";
import { MOST_NAME_CHARACTERS, titleOf } from "../state/select";
import type { Run } from "../state/types";

const LISTED_AT_ONCE = 100;

export function CompareWith({ run, className }: { run: number; className?: string }): ReactNode {
  const on = useFields("compare").compare === run;
  return (
    <Action line={on ? "compare off" : `compare ${run}`} pressed={on} className={className}>
      Compare
    </Action>
  );
}

/** Enter or leaving it keeps the name; Escape doesn't. */
function NameField({ run, close }: { run: Run; close: () => void }): ReactNode {
  return (
    <input
      className="grow"
      aria-label={`Name of run ${run.number}`}
      placeholder="A name for this run"
      defaultValue={run.name}
      maxLength={MOST_NAME_CHARACTERS}
      autoFocus
      onKeyDown={({ key, currentTarget }) => {
        if (key === "Escape") currentTarget.value = run.name;
        if (key === "Escape" || key === "Enter") currentTarget.blur();
      }}
      onBlur={({ currentTarget: { value } }) => {
        if (value !== run.name) click(`runs name ${run.number} ${quote(value)}`);
        close();
      }}
    />
  );
}

function RunRow({ run, shown, alone }: { run: Run; shown: Run | undefined; alone: boolean }): ReactNode {
  const [naming, setNaming] = useState(false);
  const { number, name, image, parent, planEdits, model } = run;
  const facts = [
    ...(name ? [titleOf({ ...run, name: "" }, 60)] : []),
    ...(image?.name && image.wordsFrom < run.tokens.length ? [image.name] : []),
    ...run.edits.map((edit) => describeEdit(edit)),
  ].join("; ");
  return (
    <div className="run" role="group" aria-label={`Run ${number}`}>
      <div className="row">
        {image && <img alt={image.name || "Its image"} src={`data:image/jpeg;base64,${image.thumbnail}`} />}
        {naming ? (
          <NameField run={run} close={() => setNaming(false)} />
        ) : (
          <Action line={`show ${number}`} pressed={run === shown} className="grow mono">
            {number} {parent === null ? "" : `↳${parent} `}
            {titleOf(run, 60)}
          </Action>
        )}
        {model !== shown?.model && <span className="faint">{shorten(model.split("/").at(-1) ?? "", 14)}</span>}
        {planEdits > 0 && <span className="pruned-mark">pruned</span>}
        {run !== shown && <CompareWith run={number} className="small" />}
        <button type="button" className="small" aria-label={`Name run ${number}`} onClick={() => setNaming(true)}>
          Name
        </button>
        <Action line={`runs remove ${number}`} label={`Remove run ${number}`} className="small" disabled={alone}>
          ✕
        </Action>
      </div>
      {facts && (
        <p className="faint" title={facts}>
          {facts}
        </p>
      )}
    </div>
  );
}

export const Runs = memo(function Runs({ folded }: { folded: boolean }): ReactNode {
  const { runs, removedRuns, run: current } = useFields("runs", "removedRuns", "run");
  const [listed, setListed] = useState(LISTED_AT_ONCE);
  const [shown, removed] = [runs.find(({ number }) => number === current), removedRuns.at(-1)];
  if (runs.length < 2 && !removed) return null;
  return (
    <section aria-label="Runs">
      <details className="runs" open={!folded}>
        <summary>
          <h2>Runs</h2> <span className="faint">{`${runs.length} in all; run ${current} is on show`}</span>
        </summary>
        <div>
          {runs
            .slice(-listed)
            .reverse()
            .map((run) => (
              <RunRow key={run.number} run={run} shown={shown} alone={runs.length < 2} />
            ))}
          {runs.length > listed && (
            <button type="button" onClick={() => setListed(listed + LISTED_AT_ONCE)}>
              Show earlier runs
            </button>
          )}
        </div>
        {removed && (
          <p className="row">
            <span className="faint grow clip">{`Removed: ${removed.number} ${titleOf(removed, 40)}`}</span>
            <Action line="runs restore" className="small">
              Put back
            </Action>
          </p>
        )}
      </details>
    </section>
  );
});
