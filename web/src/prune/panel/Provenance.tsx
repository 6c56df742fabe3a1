/** Who did what, and with which input. The newest is first. */

import { type ReactNode, useState } from "react";

import { printable } from "../../charts/text";
import type { Entry } from "../state/types";

const MOST_SHOWN = 200;

const clock = (time: number): string => new Date(time).toLocaleTimeString("en-GB");

export function Provenance({ log }: { log: readonly Entry[] }): ReactNode {
  const [changesOnly, setChangesOnly] = useState(false);
  const entries = [...log.entries()].filter(([, { action, commits }]) =>
    changesOnly ? commits : action.type !== "select",
  );
  return (
    <section aria-label="Provenance">
      <header>
        <h2>Provenance</h2>
        <button type="button" className="small" aria-pressed={changesOnly} onClick={() => setChangesOnly(!changesOnly)}>
          Changes only
        </button>
      </header>
      {!entries.length && <p className="faint">Each step will be listed here, with who took it and how.</p>}
      <ol className="provenance">
        {entries
          .slice(-MOST_SHOWN)
          .reverse()
          .map(([index, { time, actor, input, text, commits }]) => (
            <li key={index} data-commits={commits} data-actor={actor}>
              <time>{clock(time)}</time>
              <span className="who">{actor === input ? actor : `${actor} · ${input}`}</span>
              <span>{printable(text)}</span>
            </li>
          ))}
      </ol>
      {entries.length > MOST_SHOWN && (
        <p className="faint">
          <code>prune log</code> lists the earlier ones.
        </p>
      )}
    </section>
  );
}
