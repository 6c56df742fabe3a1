/** What the real model did without the culprits, and the buttons that repeat it on the run. */

import type { ReactNode } from "react";

import type { WhyProof, WhyReport } from "../../api/messages.generated";
import { plural, printable } from "../../charts/text";
import { BakeIn } from "../../diff/BakeIn";
import { Action } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { likenessLine, whyPredictionLine } from "../lines";
import { chance, counted, figureOf, partName, quoted } from "../names";
import { isEdited, laidSince, removedParts, runOf } from "../state/select";
import type { Asked } from "../state/types";

function median(values: number[]): number {
  const [sorted, middle] = [values.toSorted((a, b) => a - b), (values.length - 1) / 2];
  return ((sorted[Math.floor(middle)] ?? 0) + (sorted[Math.ceil(middle)] ?? 0)) / 2;
}

function rowsOf({
  question,
  proof,
}: WhyReport): { kind: string; label: string; prob: number | null; title?: string }[] {
  const removed = !proof ? "the culprits" : proof.found ? counted(proof.culprits) : `the best ${proof.tried}`;
  const draws = proof?.random_probs ?? [];
  return [
    { kind: "whole", label: "As it is", prob: question.part ? 1 : question.prob },
    { kind: "without", label: `Without ${removed}`, prob: proof?.prob_without ?? null },
    {
      kind: "random",
      label: "Without random ones",
      prob: draws.length ? median(draws) : null,
      title: draws.length
        ? `As many parts of like size. The median of ${draws.map((each) => figureOf(question, each)).join(", ")}`
        : undefined,
    },
  ];
}

/** Its three rows are there from the start, so nothing moves when the proof arrives. */
export function Bars({ report, working }: { report: WhyReport; working: boolean }): ReactNode {
  const { question, proof } = report;
  if (proof ? !proof.tried : !working) return null;
  const rows = rowsOf(report);
  const measure = question.output === "embedding" ? "Cosine similarity" : `Probability of ${quoted(question.target)}`;
  const most = Math.max(...rows.map(({ prob }) => prob ?? 0)) || 1;
  return (
    <figure className="why-bars">
      <figcaption className="faint clip">
        {question.part ? "Its activation" : measure}, tested on the real model
      </figcaption>
      {rows.map(({ kind, label, prob, title }) => (
        <div key={kind} data-bar={kind} title={title}>
          <span className="clip">{label}</span>
          <span className={prob === null && !proof ? "track why-waiting" : "track"}>
            <i style={{ width: `${(100 * (prob ?? 0)) / most}%` }} />
          </span>
          <output>
            {prob === null
              ? proof
                ? "not run"
                : "…"
              : prob === 1 && question.part
                ? "100%"
                : figureOf(question, prob)}
          </output>
        </div>
      ))}
    </figure>
  );
}

/** Without it, a why of an edited run would read as the plain model's. */
export function UnderEdits({ asked }: { asked: Asked }): ReactNode {
  const state = useFields("runs", "run", "busy", "connection", "workspace");
  if (!asked.edits?.length) return null;
  const undoable = state.workspace === "explore" && state.connection !== "replay" && !isEdited(state, asked);
  const edits = printable(asked.edits.join("; "));
  return (
    <div className="why-notice why-small">
      <p className="grow clip" title={edits}>
        <b>Under {plural(asked.edits.length, "edit")}:</b> {edits}
      </p>
      {undoable && (
        <Action line="undo" hint="U" className="small" disabled={state.busy !== null}>
          Undo
        </Action>
      )}
    </div>
  );
}

/** The run's answer under its present edits. Null while they are those that the why was asked under. */
export function Now({ asked, report }: { asked: Asked; report: WhyReport }): ReactNode {
  const state = useFields("runs", "run", "whyNow", "loaded", "busy", "connection", "workspace");
  if (state.workspace !== "explore" || !isEdited(state, asked)) return null;
  const { position, target_ids, target, likeliest } = report.question;
  const { whyNow: now, loaded, busy } = state;
  const current = now?.recording === loaded?.info.id && now?.position === position ? now : null;
  const [first, own] = [current?.candidates?.[0], current?.candidates?.find(({ id }) => id === target_ids[0])];
  const edits = laidSince(runOf(state), asked);
  const [laid, live] = [edits.length, state.connection !== "replay"];
  const floor = current?.candidates?.at(-1)?.prob;
  const again = report.question.output === "embedding" && likenessLine(state, asked.ask);
  const was = likeliest.find(({ id }) => id === target_ids[0]);
  return (
    <div className="why-now" role="status" aria-label="The answer now">
      <p>
        {first ? (
          <>
            {first.id === likeliest[0]?.id ? "It still says" : "Now it says"} <b>{quoted(first.token)}</b>{" "}
            {chance(first.prob)}
            {target_ids.length === 1 && first !== own && floor !== undefined && (
              <span className="faint">
                {" "}
                · {quoted(target)} {own ? chance(own.prob) : `under ${chance(floor)}`}
              </span>
            )}
            {first === own && was && <span className="faint"> · it was {chance(was.prob)}</span>}
          </>
        ) : again ? (
          "The embedding has changed. Ask again for its similarity now."
        ) : (
          (current?.problem ?? (current ? "The logits are NaN." : "Reading the new answer…"))
        )}
      </p>
      <div className="row">
        {live && laid > 0 && (
          <Action line="why restore" className="why-main" disabled={busy !== null}>
            Put {laid === 1 && (edits[0]?.removes?.length ?? 0) <= 1 ? "it" : "them"} back
          </Action>
        )}
        {live && laid > 1 && (
          <Action line="undo" hint="U" disabled={busy !== null}>
            Undo
          </Action>
        )}
        {laid > 0 && <BakeIn />}
        {live && again && <Action line={again}>Ask again</Action>}
        {live && first && (
          <Action line={whyPredictionLine(position, first.id)} className="clip why-shrinks">
            Why {quoted(first.token)} now?
          </Action>
        )}
      </div>
      <p className="faint why-small">
        The why on show describes the run before {laid ? "this edit" : "its edits changed"}.
      </p>
    </div>
  );
}

function Otherwise({ proof, asked }: { proof: WhyProof; asked: Asked }): ReactNode {
  if (proof.failure !== "no_small_set" || asked.ask.proof_by === "head") return null;
  return <Action line="why by heads">Try removing heads instead</Action>;
}

export function Removal({ asked, report, working }: { asked: Asked; report: WhyReport; working: boolean }): ReactNode {
  const [{ busy, connection, workspace }, removed] = [
    useFields("busy", "connection", "workspace"),
    useSelect(removedParts),
  ];
  const { proof } = report;
  if (connection === "replay")
    return <p className="faint why-small">A replay has no model, so parts can't be removed here.</p>;
  if (proof && !proof.found) return <Otherwise proof={proof} asked={asked} />;
  if (!proof && !working)
    return (
      asked.ask.until === "scores" && (
        <Action line="why again" className="primary why-main">
          Test it on the real model
        </Action>
      )
    );
  if (workspace === "explore" && proof?.culprits.every((part) => removed.has(partName(part)))) return null;
  return (
    <Action line="why remove" className="primary why-main" disabled={!proof || busy !== null}>
      {proof
        ? `Remove ${proof.culprits.length > 1 ? "these" : "this"} ${counted(proof.culprits).replace(/^1 (\w+)$/, "$1")}`
        : "Looking for the culprits…"}
    </Action>
  );
}
