/** The Features view, which covers Explore's scene: an index, ways into it, and one unit's card. */

import type { ReactNode } from "react";

import { coverageText, fitText } from "./units";
import type { IndexEntry } from "../api/messages.generated";
import * as select from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Progress } from "./Builder";
import { Awaited, Card, Warning } from "./Card";
import { useAnswer, useIndexFlag } from "./hooks";
import { Active, IndexPicker, Search } from "./Lists";
import { NewIndex } from "./NewIndex";

function Picked({ entry, unit }: { entry: IndexEntry; unit: number }): ReactNode {
  const { status, busy } = useFields("status", "busy");
  const [flag, noun, own] = [useIndexFlag(entry), select.nounOf(entry), useSelect(select.ownRecording)];
  const ablated = useSelect((state) => select.isAblated(state, entry, unit));
  const inScene = noun === "neuron" && entry.layer !== null && entry.site === select.neuronSite(entry.layer);
  return (
    <>
      <header className="row">
        <h2 className="accent grow">{`${noun} ${unit}`}</h2>
        {entry.images && (
          <>
            <Action line={`feature ${unit - 1} ${flag}`} label={`Previous ${noun}`} disabled={unit === 0}>
              ‹
            </Action>
            <Action line={`feature ${unit + 1} ${flag}`} label={`Next ${noun}`} disabled={unit === entry.n_units - 1}>
              ›
            </Action>
          </>
        )}
        {inScene && own && <Action line={`goto neuron ${entry.layer} ${unit}`}>Go there</Action>}
        <Action line={`ablate feature ${unit} ${flag}`} className="primary" disabled={!own || busy !== null || ablated}>
          {ablated ? "Ablated" : `Ablate this ${noun}`}
        </Action>
        {Boolean(status?.lenses.length) && !select.inTower(entry) && (
          <Action line={`feature ${unit} --chat ${flag}`} className="primary">
            Steer in Chat
          </Action>
        )}
      </header>
      {ablated && noun === "feature" && (
        <p className="faint small-print">
          {select.isTranscoder(entry)
            ? `Its part is taken out of ${entry.output_site}. Its values here stay, since it reads an earlier site.`
            : "Its part is taken out of this run. Any value that it still has is what its encoder reads in the rest."}
        </p>
      )}
      <Card entry={entry} slot="card" />
    </>
  );
}

function Browser({ entry }: { entry: IndexEntry }): ReactNode {
  const [unit, own] = [useSelect(select.pickedUnit), useSelect(select.ownRecording)];
  return (
    <div className="browser">
      <nav aria-label="Units">
        <Search entry={entry} />
        {select.inTower(entry) ? (
          <p className="faint">A tower's units are active at patches, and not at this run's tokens.</p>
        ) : own ? (
          <Active entry={entry} />
        ) : (
          <p className="faint">Run a prompt on this model to see what is active.</p>
        )}
      </nav>
      <article aria-label="Card" key={unit}>
        {unit === null ? (
          <>
            {select.inTower(entry) ? (
              <Action line="feature 0">Open {select.nounOf(entry)} 0</Action>
            ) : (
              <p>
                Search for a word, or click a {select.nounOf(entry)} that is active on this prompt, to see its card.
              </p>
            )}
            <NewIndex />
          </>
        ) : (
          <Picked entry={entry} unit={unit} />
        )}
      </article>
    </div>
  );
}

function Empty(): ReactNode {
  const { value, problem } = useAnswer("indexes");
  const { status } = useFields("status");
  if (!status?.model) return <p className="faint">An index belongs to a model. Load one to see its indexes.</p>;
  if (!value) return <Awaited problem={problem} />;
  return (
    <>
      <p className="row">
        This model has no index yet. <Action line="index list">Look again</Action>
      </p>
      <NewIndex />
    </>
  );
}

export function Features(): ReactNode {
  const [entry, all, unit] = [useSelect(select.chosenIndex), useSelect(select.indexesOf), useSelect(select.pickedUnit)];
  return (
    <div className="features" role="region" aria-label="Features">
      <header>
        <div className="row">
          <h2>Features</h2>
          {entry && <IndexPicker entry={entry} among={all} />}
          <span className="grow" />
          {unit !== null && <Action line="feature off">New index…</Action>}
          <Action line="features off" hint="Esc">
            Back to the model
          </Action>
        </div>
        {entry && (
          <p className="faint small-print">
            {coverageText(entry)}.{select.nounOf(entry) === "feature" && ` ${fitText(entry)}.`}
          </p>
        )}
        {entry && <Warning entry={entry} />}
        <Progress />
      </header>
      {entry ? (
        <Browser entry={entry} />
      ) : (
        <article>
          <Empty />
        </article>
      )}
    </div>
  );
}
