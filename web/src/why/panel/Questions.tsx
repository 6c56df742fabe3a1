/** Other questions about the same token, other kinds of part, and the whys that were asked earlier. */

import { type ReactNode, useState } from "react";

import type { WhyReport } from "../../api/messages.generated";
import { oneLine, plural, quote, shorten } from "../../charts/text";
import { Action, click, submitting } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { rivalLine, typedWord, whyPredictionLine } from "../lines";
import { chance, quoted, wordOf } from "../names";
import { askedInUse, askedInView } from "../state/select";
import type { Asked } from "../state/types";
import { Likeness } from "./Likeness";

const MOST_LISTED = 5;

export function RivalPicker({ report: { question } }: { report: WhyReport }): ReactNode {
  const rivals = question.likeliest.filter(({ id }) => id !== question.target_ids[0]);
  const choose = (value: string) => click(rivalLine(question, value === "none" ? null : Number(value)));
  return (
    <select className="why-rival" aria-label="Rather than" value="" onChange={({ target }) => choose(target.value)}>
      <option value="" hidden>
        rather than…
      </option>
      {rivals.map(({ id, token, prob }) => (
        <option key={id} value={id}>{`${shorten(wordOf(token, question.target), 30)} (${chance(prob)})`}</option>
      ))}
      {question.against !== null && <option value="none">anything else</option>}
    </select>
  );
}

function AnyAnswer({ report: { question } }: { report: WhyReport }): ReactNode {
  const [[target, setTarget], [rival, setRival]] = [useState(""), useState("")];
  const classifies = question.output === "class" || question.output === "token_class";
  const spelled = (text: string) => (classifies ? quote(text.trim()) : typedWord(text));
  const own = target.trim() ? spelled(target) : `#${question.target_ids.join(",")}`;
  const line = `why ${own} --at ${question.position}${rival.trim() ? ` --against ${spelled(rival)}` : ""}`;
  const able = Boolean(target.trim() || rival.trim());
  return (
    <form className="row" onSubmit={submitting(able && line)}>
      <input
        className="grow"
        aria-label="Answer"
        placeholder={wordOf(question.target)}
        value={target}
        onChange={(event) => setTarget(event.target.value)}
      />
      <input
        className="grow"
        aria-label="Rival"
        placeholder="rather than…"
        value={rival}
        onChange={(event) => setRival(event.target.value)}
      />
      <button type="submit" disabled={!able}>
        Why?
      </button>
    </form>
  );
}

function Parts({ asked: { ask } }: { asked: Asked }): ReactNode {
  const { whyDictionaries } = useFields("whyDictionaries");
  const features = (names: string[]) => `features ${names.map(quote).join(" ")}`;
  const value = ask.dictionaries?.length ? features(ask.dictionaries) : ask.proof_by === "head" ? "heads" : "neurons";
  const sets = [...whyDictionaries.map((name) => [name]), ...(ask.dictionaries?.length ? [ask.dictionaries] : [])];
  return (
    <label className="row">
      <span className="faint">Find culprits among</span>
      <select className="grow" value={value} onChange={({ target }) => click(`why by ${target.value}`)}>
        <option value="neurons">neurons</option>
        <option value="heads">heads</option>
        {[...new Map(sets.map((names) => [features(names), names]))].map(([each, names]) => (
          <option key={each} value={each}>{`features of ${names.join(", ")}`}</option>
        ))}
      </select>
    </label>
  );
}

export function OtherQuestions({ asked, report }: { asked: Asked; report: WhyReport }): ReactNode {
  const { question } = report;
  const others = question.likeliest.filter(({ id }) => id !== question.target_ids[0]).slice(0, MOST_LISTED);
  if (question.output === "embedding")
    return (
      <>
        <Likeness key={asked.number} />
        <section>
          <Parts asked={asked} />
        </section>
      </>
    );
  return (
    <section aria-label="Ask about another answer">
      <h2>Ask about another answer</h2>
      <div className="row wrap">
        {others.map(({ id, token, prob }) => (
          <Action key={id} line={whyPredictionLine(question.position, id)} label={`Why ${quoted(token)}?`}>
            {shorten(wordOf(token), 24)} <span className="faint">{chance(prob)}</span>
          </Action>
        ))}
      </div>
      <AnyAnswer key={asked.number} report={report} />
      <Parts asked={asked} />
    </section>
  );
}

export function EarlierWhys(): ReactNode {
  const [all, shown, { runs, connection }] = [
    useSelect(askedInUse),
    useSelect(askedInView),
    useFields("runs", "connection"),
  ];
  const others = all.filter((each) => each !== shown && each.title);
  if (!others.length) return null;
  const title = connection === "replay" ? "Whys in this replay" : "Asked earlier";
  const after = ({ origin, ask, edits }: Asked) => {
    const [tokens, end] = [runs.find((run) => run.origin === origin)?.tokens, (ask.position ?? 0) + 1];
    const text = tokens ? `…${oneLine(tokens.slice(Math.max(0, end - 5), end))}` : "in Chat";
    return edits?.length ? `${plural(edits.length, "edit")}, ${text}` : text;
  };
  return (
    <section aria-label={title}>
      <h2>{title}</h2>
      <div className="why-earlier">
        {others.toReversed().map((each) => (
          <div className="row" key={each.number}>
            <Action line={`why show ${each.number}`} className="grow clip">
              {each.title} <span className="faint">{after(each)}</span>
            </Action>
            {connection !== "replay" && (
              <Action line={`why forget ${each.number}`} className="small" label={`Forget why ${each.number}`}>
                ✕
              </Action>
            )}
          </div>
        ))}
      </div>
    </section>
  );
}
