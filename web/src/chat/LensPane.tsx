/** One lens on the stage: which it is and what fitted it, over its cloud or the picked word's trace. */

import type { ReactNode } from "react";

import { underWay } from "../api/jobs";
import { fittedOn } from "../charts/words";
import type { LensInfo } from "../api/messages.generated";
import { columnAt, heardOf, lensesOf, playheadOf } from "./state/select";
import { Action, click } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import { Cloud } from "./Cloud";
import { TraceMap } from "./TraceMap";

interface PaneProps {
  lens: LensInfo;
  /** All that are on show. */
  lenses: LensInfo[];
}

function Caption({ lens, lenses }: PaneProps): ReactNode {
  const state = useFields("chat", "heard", "status");
  const offered = lensesOf(state);
  // The label is that of the columns on show, which may be older than a lens that is being fitted.
  const read = heardOf(state, lens)?.lens ?? lens;
  const [beside] = lenses.filter(({ id }) => id !== lens.id);
  const choose = (id: string) => {
    const ids = lenses.map((each) => (each.id === lens.id ? id : each.id === id ? lens.id : each.id));
    click(`lens ${ids.join(" ")}`);
  };
  const fit = state.status?.fit;
  const other = offered.find(({ id }) => id !== lens.id);
  return (
    <header className="row">
      <select aria-label="Lens" value={lens.id} onChange={(event) => choose(event.target.value)}>
        {offered.map(({ id, title }) => (
          <option key={id} value={id}>
            {title}
          </option>
        ))}
      </select>
      <span className="faint clip" title={read.origin}>
        {fittedOn(read)}
        {!other && lens.id === "logit" && state.status ? "; this model has no other lens yet" : ""}
        {fit && underWay(fit) && `; fitting, ${Math.floor(fit.done)} of ${fit.total}`}
      </span>
      {beside ? (
        <Action line={`lens ${beside.id}`} className="small" label={`Close the ${lens.title}`}>
          ✕
        </Action>
      ) : (
        other && (
          <Action line={`lens ${lens.id} ${other.id}`} className="small">
            + {other.title} beside it
          </Action>
        )
      )}
    </header>
  );
}

function Picture({ lens, lenses }: PaneProps): ReactNode {
  const state = useFields("chat", "heard", "heardProblems", "status", "connection");
  const { view, word, shown } = state.chat;
  const heard = heardOf(state, lens);
  const problem = state.heardProblems[`${shown}/${lens.id}`];
  if (problem && !heard?.complete)
    return (
      <div className="pane-note" role="alert">
        <p>{problem}</p>
        <Action line={`lens ${lenses.map(({ id }) => id).join(" ")}`}>Try again</Action>
      </div>
    );
  if (!heard || !columnAt(heard.columns, playheadOf(state)))
    return (
      <p className="pane-note faint" role="status">
        {state.connection === "open" ? "Reading…" : "These words will be read when the server is back."}
      </p>
    );
  return view === "trace" && word ? <TraceMap heard={heard} word={word} large /> : <Cloud heard={heard} />;
}

export function LensPane({ lens, lenses }: PaneProps): ReactNode {
  return (
    <section className="lens-pane" aria-label={lens.title}>
      <Caption lens={lens} lenses={lenses} />
      <Picture lens={lens} lenses={lenses} />
    </section>
  );
}
