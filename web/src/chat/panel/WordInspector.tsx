/** The picked word: its story through the turn, its trace, and the three ways to change it. */

import { Fragment, type ReactNode, useState } from "react";

import { changeFrom } from "../../explore/commands/intervening";
import { DEFAULT_STRENGTH, typedWord, wordArgument } from "../commands/thoughts";
import { printable, quote, visible } from "../../charts/text";
import { SEEN, storyLines, storyOf } from "../picture/wordStory";
import * as select from "../state/select";
import type { Heard, Picked } from "../state/types";
import { Action, submitting } from "../../shell/widgets/controls";
import { useTrack } from "../../shell/Timeline";
import { useFields } from "../../shell/widgets/useFields";
import { TraceLegend } from "../legends";
import { TraceMap } from "../TraceMap";
import { Stacking } from "./Stacking";

function Changes({ word }: { word: Picked }): ReactNode {
  const state = useFields("chat", "heard", "status", "busy", "connection");
  const track = useTrack();
  const [strength, setStrength] = useState(String(DEFAULT_STRENGTH));
  const [other, setOther] = useState("");
  if (!track || state.connection === "replay") return null;
  const from = changeFrom(track);
  const unable = state.busy !== null || state.connection !== "open" || !select.readable(state);
  const [name, at] = [wordArgument(word), `--token ${from}`];
  const swappable = !unable && other.trim() !== "";
  return (
    <div className="changes" role="group" aria-label="Change this thought">
      <div className="row">
        <form className="row grow" onSubmit={submitting(swappable && `swap ${name} ${typedWord(other.trim())} ${at}`)}>
          <input
            className="grow"
            aria-label="Swap with"
            placeholder="swap with…"
            value={other}
            onChange={(event) => setOther(event.target.value)}
          />
          <button type="submit" className="primary" disabled={!swappable}>
            Swap
          </button>
        </form>
        <form className="row" onSubmit={submitting(!unable && `steer ${name} ${strength || quote("")} ${at}`)}>
          <input
            type="number"
            step="any"
            aria-label="Steering strength"
            title="In median residual norms. Negative steers away."
            value={strength}
            onChange={(event) => setStrength(event.target.value)}
          />
          <button type="submit" className="primary" disabled={unable}>
            Steer
          </button>
        </form>
        <Action line={`ablate word ${name} ${at}`} className="primary" disabled={unable}>
          Ablate
        </Action>
      </div>
      <p className="faint small-print clip">
        From token {from} <span className="mono">{visible(track.tokenAt(from))}</span> on
        {from === track.position ? ", beside a random control." : ". Scrub back to start later."}
      </p>
      <Stacking />
    </div>
  );
}

function Story({ word, heard }: { word: Picked; heard: Heard }): ReactNode {
  const state = useFields("chat", "heard", "traces");
  const story = storyOf(heard, word, select.traceOf(state, heard), select.playheadOf(state));
  const held = state.traces[heard.lens.id];
  return (
    <>
      <dl className="story">
        {storyLines(story, heard, select.shownIsWithheld(state)).map(({ name, text, position }) => (
          <Fragment key={name}>
            <dt
              className="faint"
              title={name.startsWith("First") ? `The first token at which a layer gives it ${SEEN * 100}%` : undefined}
            >
              {name}
            </dt>
            <dd>{position === undefined ? text : <Action line={`token ${position}`}>{text}</Action>}</dd>
          </Fragment>
        ))}
      </dl>
      {held?.problem && held.key === select.traceKey(state, heard) && <p className="problem">{held.problem}</p>}
    </>
  );
}

export function WordInspector({ word, heard }: { word: Picked; heard: Heard[] }): ReactNode {
  const { view } = useFields("chat").chat;
  return (
    <section className="word-inspector" aria-label="Word">
      <header>
        <h2>
          <span className="word">{printable(word.text)}</span> <span className="faint">#{word.id}</span>
        </h2>
        <Action line="word off" hint="Esc" label="Deselect" className="small">
          ✕
        </Action>
      </header>
      <Changes word={word} />
      {heard.map((each) => (
        <Fragment key={each.lens.id}>
          {heard.length > 1 && <h3>{each.lens.title}</h3>}
          <Story word={word} heard={each} />
          {view === "cloud" && <TraceMap heard={each} word={word} />}
        </Fragment>
      ))}
      {view === "cloud" && <TraceLegend />}
    </section>
  );
}
