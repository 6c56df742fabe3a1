/** Diff's side panel: what to undo and what to keep, a fact to correct, and the repairs so far. */

import { type ReactNode, useState } from "react";

import { plural, printable, quote } from "../../charts/text";
import { shortName } from "../../shell/state/sources";
import { Action, click, submitting } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";
import { TextOptions } from "../ScanView";
import { comparisonOf, missingOf, repairsUnderWay } from "../state/select";
import type { Comparison, Purpose, Repair } from "../state/types";

const ADVICE = {
  undo: "Prompts that end where the habit shows. There the model is to answer as its base does. Give eight or more, since some are held out.",
  keep: "Prompts that show habits which should stay.",
};

function Marks({ comparison, purpose }: { comparison: Comparison; purpose: Purpose }): ReactNode {
  const marks = comparison[purpose];
  return (
    <div role="group" aria-label={`Examples to ${purpose}`}>
      <header>
        <h3 className="grow">
          To {purpose} <span className="faint">{marks.length || ""}</span>
        </h3>
        {marks.length > 1 && (
          <Action line={`diff unmark ${purpose} all`} className="small">
            Clear
          </Action>
        )}
      </header>
      {!marks.length && <p className="faint diff-small">{ADVICE[purpose]}</p>}
      <ol className="diff-marks">
        {marks.map(({ text }, index) => (
          <li key={index} className="row">
            <span className="grow clip" title={printable(text)}>
              <bdi>{printable(text)}</bdi>
            </span>
            <Action line={`diff unmark ${purpose} ${index + 1}`} label="Take the mark away" className="small">
              ✕
            </Action>
          </li>
        ))}
      </ol>
    </div>
  );
}

function Undoing({ comparison }: { comparison: Comparison }): ReactNode {
  const state = useFields("diff", "status");
  const [{ keepText }, { base, tuned, undo }] = [state.diff, comparison];
  const able = undo.length > 0 && !repairsUnderWay(state).length && !missingOf(state, base, tuned).length;
  return (
    <section aria-label="Undo a habit">
      <h2>Undo a habit</h2>
      <Marks comparison={comparison} purpose="undo" />
      <Marks comparison={comparison} purpose="keep" />
      <div className="row">
        <span className="faint diff-small">Also keep</span>
        <select
          className="grow"
          aria-label="Text to keep"
          title="Ordinary text, on which a repair should change nothing. It shouldn't set the habit off."
          value={keepText.source}
          onChange={({ target }) => click(`diff keep ${quote(target.value)}`)}
        >
          <TextOptions chosen={keepText} />
        </select>
        <Action line="diff undo" className="primary" disabled={!able}>
          {undo.length ? `Undo ${plural(undo.length, "example")}` : "Undo"}
        </Action>
      </div>
    </section>
  );
}

function Correcting({ model, open }: { model: string; open: boolean }): ReactNode {
  const [[prompts, setPrompts], [answer, setAnswer]] = [useState(""), useState("")];
  const lines = prompts.split("\n").filter((line) => line.trim());
  const line = lines.length > 0 && answer.trim() !== "" && `diff correct ${[...lines, answer].map(quote).join(" ")}`;
  return (
    <section aria-label="Correct a fact">
      <details open={open}>
        <summary>
          <b>Correct a fact</b> <span className="faint">of {shortName(model)}</span>
        </summary>
        <form className="diff-fact" onSubmit={submitting(line)}>
          <textarea
            aria-label="Prompts of the fact"
            placeholder={"The Eiffel Tower is in\nOne wording a line"}
            value={prompts}
            onChange={({ target }) => setPrompts(target.value)}
          />
          <div className="row">
            <input
              className="grow"
              aria-label="Answer"
              placeholder="The answer that it should give"
              value={answer}
              onChange={({ target }) => setAnswer(target.value)}
            />
            <button type="submit" className="primary" disabled={!line}>
              Correct
            </button>
          </div>
        </form>
      </details>
    </section>
  );
}

function Repairs(): ReactNode {
  const { diff, diffAnswers } = useFields("diff", "diffAnswers");
  const { repairs, repair, view } = diff;
  if (!repairs.length) return null;
  const stateOf = ({ job, ended, tuned }: Repair) => {
    const state = diffAnswers[job.id]?.state;
    return !ended ? "under way" : state === "stopped" || state === "failed" ? state : shortName(tuned.name);
  };
  return (
    <section aria-label="Repairs">
      <h2>Repairs</h2>
      {repairs.toReversed().map((each) => {
        const { number, title, ended } = each;
        return (
          <div key={number} className="row">
            <Action
              line={`diff repair ${number}`}
              className="grow clip"
              pressed={number === repair && view === "repair"}
            >
              {number} {printable(title)} <span className="faint">{stateOf(each)}</span>
            </Action>
            <Action
              line={`diff forget ${number}`}
              label={`Forget repair ${number}`}
              className="small"
              disabled={!ended}
            >
              ✕
            </Action>
          </div>
        );
      })}
    </section>
  );
}

export function DiffPanel(): ReactNode {
  const state = useFields("diff", "status", "connection");
  const [comparison, current] = [comparisonOf(state), state.status?.model];
  const model = comparison?.tuned.name ?? (current?.traits.causal ? current.id : null);
  if (state.connection === "replay") return null;
  return (
    <>
      {comparison && <Undoing comparison={comparison} />}
      {model && <Correcting model={model} open={!comparison} />}
      <Repairs />
    </>
  );
}
