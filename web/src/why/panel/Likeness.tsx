/** An embedding has no answer of its own, so a why is asked about its likeness to a text or to another run. */

import { type ReactNode, useState } from "react";

import { plural, quote } from "../../charts/text";
import { titleOf } from "../../explore/state/select";
import { askForLabels } from "../../shell/ModelPicker";
import { embeds } from "../../shell/state/traits";
import { Action, submitting } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

const MOST_RUNS = 5;

export function Likeness(): ReactNode {
  const { loaded, runs, run, connection, status } = useFields("loaded", "runs", "run", "connection", "status");
  const [text, setText] = useState("");
  if (!loaded || !embeds(loaded.info.model)) return null;
  const { id, vocab_size, traits } = loaded.info.model;
  const others = runs.filter(({ number, model }) => number !== run && model === id).slice(-MOST_RUNS);
  const takesText = traits.reads_text || (status?.captions && status.model?.id === id);
  const live = connection !== "replay";
  return (
    <section aria-label="Compare the embedding" className="likeness">
      <h2>{live ? "Why is it like…" : "Embedding"}</h2>
      <p className="faint">
        The output is an embedding of {plural(vocab_size, "dimension")}.{" "}
        {live &&
          `A why explains its cosine with another. ${others.length || takesText ? "" : "Run a second image to compare."}`}
      </p>
      {live && takesText && (
        <form className="row" onSubmit={submitting(text.trim() !== "" && `why ${quote(text.trim())}`)}>
          <input
            className="grow"
            aria-label="Text to compare with"
            placeholder="Another text"
            value={text}
            onChange={({ target }) => setText(target.value)}
          />
          <button type="submit" className="primary" disabled={!text.trim()}>
            Why?
          </button>
        </form>
      )}
      {live && (
        <div className="row wrap">
          {others.toReversed().map((other) => (
            <Action key={other.number} line={`why --like ${other.number}`} className="clip">
              {other.image && <img alt="" src={`data:image/jpeg;base64,${other.image.thumbnail}`} />} Run {other.number}{" "}
              <span className="faint">{titleOf(other, 30)}</span>
            </Action>
          ))}
          <Action line="why">Itself</Action>
          {takesText && !traits.reads_text && (
            <button type="button" onClick={askForLabels}>
              Classify by your labels…
            </button>
          )}
        </div>
      )}
    </section>
  );
}
