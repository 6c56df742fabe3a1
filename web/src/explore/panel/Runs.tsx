/** This tab's runs, the latest first. The list folds to one line while the inspector needs the room. */

import { memo, type ReactNode } from "react";

import { oneLine, shorten } from "../../charts/text";
import { Action } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

const MOST_LISTED = 100;

export function CompareWith({ run, className }: { run: number; className?: string }): ReactNode {
  const on = useFields("compare").compare === run;
  return (
    <Action line={on ? "compare off" : `compare ${run}`} pressed={on} className={className}>
      Compare
    </Action>
  );
}

export const Runs = memo(function Runs({ folded }: { folded: boolean }): ReactNode {
  const { runs, run: current } = useFields("runs", "run");
  if (runs.length < 2) return null;
  const shownModel = runs.find(({ number }) => number === current)?.model;
  return (
    <section aria-label="Runs">
      <details className="runs" open={!folded}>
        <summary>
          <h2>Runs</h2> <span className="faint">{`${runs.length} in all; run ${current} is on show`}</span>
        </summary>
        <div>
          {runs
            .slice(-MOST_LISTED)
            .reverse()
            .map(({ number, tokens, at, parent, planEdits, model }) => (
              <div className="row run" key={number}>
                <Action line={`show ${number}`} pressed={number === current} className="grow mono">
                  {number} {parent === null ? "" : `↳${parent} …`}
                  {shorten(oneLine(tokens.slice(at ?? 0)), 60)}
                </Action>
                {model !== shownModel && <span className="faint">{shorten(model.split("/").at(-1) ?? "", 14)}</span>}
                {planEdits > 0 && <span className="pruned-mark">pruned</span>}
                {number !== current && <CompareWith run={number} />}
              </div>
            ))}
          {runs.length > MOST_LISTED && <Action line="runs">List the earlier ones in the terminal</Action>}
        </div>
      </details>
    </section>
  );
});
