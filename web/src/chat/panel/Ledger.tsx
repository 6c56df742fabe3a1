/** Each layer's strongest words at the playhead, with their numbers. */

import { type ReactNode, useState } from "react";

import { wordArgument } from "../commands/thoughts";
import { printable, visible } from "../../charts/text";
import { chance, strongestOf } from "../../charts/words";
import type { Word } from "../../api/messages.generated";
import { columnAt, playheadOf, shownIsWithheld, tokenAt } from "../state/select";
import type { Heard } from "../state/types";
import { click } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

const FIRST_FEW = 3;

function Entry({ word, picked, damping }: { word: Word; picked: boolean; damping: boolean }): ReactNode {
  const text = printable(word.text.trim());
  return (
    <button
      type="button"
      aria-pressed={picked}
      className={damping && word.weight < 0.5 ? "damped" : undefined}
      title={`${text} (token #${word.id}): probability ${word.prob}, damping weight ${word.weight}${word.echo ? ", an echo" : ""}`}
      onClick={() => click(`word ${wordArgument(word)}`)}
    >
      <span className={`word clip${word.echo ? " echo" : ""}`}>{text}</span>
      <span className="mono">{chance(word.prob)}</span>
    </button>
  );
}

export function Ledger({ heard: { lens, columns } }: { heard: Heard }): ReactNode {
  const state = useFields("chat", "heard");
  const [all, setAll] = useState(false);
  const { damping, word } = state.chat;
  const position = playheadOf(state);
  const column = columnAt(columns, position);
  const rows = lens.layers.map((layer, rail) => (
    <div key={layer} role="group" aria-label={`Layer ${layer}`}>
      <span className="mono faint">L{layer}</span>
      <div>
        {strongestOf(column?.words[rail] ?? [], damping)
          .slice(0, all ? undefined : FIRST_FEW)
          .map((each) => (
            <Entry key={each.id} word={each} picked={each.id === word?.id} damping={damping} />
          ))}
      </div>
    </div>
  ));
  return (
    <section aria-label={`Ledger of the ${lens.title}`}>
      <header>
        <h2>
          Token {position} <span className="mono">{visible(tokenAt(columns, position, shownIsWithheld(state)))}</span>{" "}
          <span className="faint">{lens.title}</span>
        </h2>
        <button type="button" className="small" aria-pressed={all} onClick={() => setAll(!all)}>
          top six
        </button>
      </header>
      <div className={all ? "ledger all" : "ledger"}>{rows.reverse()}</div>
      <p className="faint small-print">
        Word starts only, with raw probabilities over the whole vocabulary{damping ? ", in damped order" : ""}.
      </p>
    </section>
  );
}
