/** What the panel offers while no word is picked: the turn's notable words, and any other by name. */

import { type ReactNode, useMemo, useState } from "react";

import { typedWord, wordArgument } from "../commands/thoughts";
import { printable } from "../../charts/text";
import { notableWords } from "../picture/wordStory";
import { shownIsWithheld } from "../state/select";
import type { Heard, Picked } from "../state/types";
import { click, submitting } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

const MOST_NOTABLE = 4;

function Notable({ title, words }: { title: string; words: Picked[] }): ReactNode {
  if (!words.length) return null;
  return (
    <div className="notable" role="group" aria-label={title}>
      <span className="faint small-print">{title}</span>
      {words.map((word) => (
        <button key={word.id} type="button" className="clip" onClick={() => click(`word ${wordArgument(word)}`)}>
          <span className="word">{printable(word.text.trim())}</span>
        </button>
      ))}
    </div>
  );
}

export function WordFinder({ heard: { columns, complete } }: { heard: Heard }): ReactNode {
  const state = useFields("chat", "following");
  const [text, setText] = useState("");
  const over = complete && !state.following && !shownIsWithheld(state);
  const { early, unsaid } = useMemo(() => notableWords(over ? columns : [], MOST_NOTABLE), [over, columns]);
  return (
    <section aria-label="Pick a word">
      <h2>Pick a word to trace, steer, ablate or swap</h2>
      <form className="row" onSubmit={submitting(text.trim() !== "" && `word ${typedWord(text.trim())}`)}>
        <input
          className="grow"
          aria-label="Any word"
          placeholder="Click one in the cloud, or type any"
          value={text}
          onChange={(event) => setText(event.target.value)}
        />
        <button type="submit" disabled={!text.trim()}>
          Pick
        </button>
      </form>
      <Notable title="Seen early" words={early} />
      <Notable title="Never said" words={unsaid} />
    </section>
  );
}
