/** Ways to a unit: the index, a search, and what is active at the playhead. */

import { type ReactNode, useState } from "react";

import { MOST_TEXT } from "./commands/features";
import { number, quote, visible } from "../charts/text";
import { count, gistOf, indexTitle, searchText, share } from "./units";
import type { IndexEntry, UnitSummary } from "../api/messages.generated";
import { MOST_FOUND, nameOf, nounOf, pickedUnit } from "./state/select";
import { getState } from "../shell/state/store";
import { Action, click, submitting } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Awaited } from "./Card";
import { useAnswer, useIndexFlag } from "./hooks";

export function IndexPicker({ entry, among }: { entry: IndexEntry; among: IndexEntry[] }): ReactNode {
  const name = (each: IndexEntry) => nameOf(getState(), each);
  return (
    <select aria-label="Index" value={name(entry)} onChange={({ target }) => click(`index use ${target.value}`)}>
      {among.map((each) => (
        <option key={each.id} value={name(each)}>
          {indexTitle(each)}
          {name(each) === each.id && ` · ${each.id}`}
        </option>
      ))}
    </select>
  );
}

interface UnitsProps<T> {
  entry: IndexEntry;
  units: T[];
  /** The heading of the last column, and its text. */
  column: string;
  figure(unit: T): string;
}

function Units<T extends UnitSummary>({ entry, units, column, figure }: UnitsProps<T>): ReactNode {
  const flag = useIndexFlag(entry);
  const picked = useSelect((state) => (state.features.index === entry.id ? pickedUnit(state) : null));
  if (!units.length) return null;
  return (
    <div className="units">
      <div className="unit-row faint">
        <span>{nounOf(entry)}</span>
        <span>label, or what it peaks on</span>
        <span>{column}</span>
      </div>
      {units.map((each) => (
        <Action
          key={each.unit}
          line={`feature ${each.unit} ${flag}`}
          className="unit-row"
          pressed={each.unit === picked}
        >
          <span className="accent">{each.unit}</span>
          <span className={each.label ? "clip" : "clip mono"}>{gistOf(each)}</span>
          <span>{figure(each)}</span>
        </Action>
      ))}
    </div>
  );
}

function SearchField({ entry, query }: { entry: IndexEntry; query: string }): ReactNode {
  const [text, setText] = useState(query);
  const [searched, setSearched] = useState(query);
  if (searched !== query) {
    setSearched(query);
    setText(query);
  }
  return (
    <form className="row" role="search" onSubmit={submitting(`feature search ${quote(text)}`)}>
      <input
        className="grow"
        aria-label="Search by token or label"
        placeholder={`Find ${nounOf(entry)}s by token or label`}
        maxLength={MOST_TEXT}
        value={text}
        onChange={({ target }) => setText(target.value)}
      />
      <button type="submit">Search</button>
      {query && (
        <Action line="feature search" label="Clear the search">
          ✕
        </Action>
      )}
    </form>
  );
}

/** With no text, it lists the labelled units. */
export function Search({ entry }: { entry: IndexEntry }): ReactNode {
  const { query } = useFields("features").features;
  const { value: found, problem } = useAnswer("found");
  const own = useAnswer("spelling").value;
  const numbered = /^\d+$/.test(query) && Number(query) < entry.n_units;
  return (
    <div className="finder" role="group" aria-label="Search results">
      <SearchField entry={entry} query={query} />
      {numbered && <Action line={`feature ${query}`}>{`Open ${nounOf(entry)} ${query}`}</Action>}
      {!found && (query || problem) && <Awaited problem={problem} />}
      {found && query && <p className="faint">{searchText(query, found, own)}</p>}
      {found && (
        <Units
          entry={entry}
          units={found}
          column={query ? "matches" : "density"}
          figure={(each) => share(query ? (each.share ?? 0) : each.density)}
        />
      )}
      {found?.length === MOST_FOUND && <p className="faint small-print">These are the first {MOST_FOUND}.</p>}
    </div>
  );
}

/** While the playhead's answer is on its way the last rows stay, dimmed and without their numbers. */
export function Active({ entry }: { entry: IndexEntry }): ReactNode {
  const { loaded, position } = useFields("loaded", "position");
  const { value: active, problem, current } = useAnswer("active");
  const shown = active && active.units.length < active.n_active ? `; the ${active.units.length} largest` : "";
  const missed =
    typeof active?.error === "number" ? ` The dictionary's error is ${share(active.error)} of the norm.` : "";
  return (
    <div className="finder" role="group" aria-label="Active here" aria-busy={!current}>
      <h3 className="clip">
        Active at token {position} <span className="mono">{visible(loaded?.info.tokens[position])}</span>
      </h3>
      {!active && <Awaited problem={problem} />}
      {active && current && !active.ordinary && (
        <p className="poor-fit">
          This is an attention sink or a special token. Indexes and most dictionaries leave those out, so these values
          may not mean what they do elsewhere.
        </p>
      )}
      {active && (
        <>
          <p className="faint small-print" style={{ visibility: current ? undefined : "hidden" }}>
            {count(active.n_active)} of {count(entry.n_units)}
            {shown}.{missed}
          </p>
          <Units
            entry={entry}
            units={active.units}
            column="value"
            figure={({ value }) => (current ? number(value, 3) : "")}
          />
        </>
      )}
    </div>
  );
}
