/** The pruned model beside the original: speed, lost mechanisms and samples. */

import type { ReactNode } from "react";

import { kindText, lossText } from "../picture/damage";
import { oneLine } from "../../charts/text";
import type { Behaviour } from "../../api/messages.generated";
import { isDistilling, keyOf, planQuestion, resultOf } from "../state/select";
import type { Bench } from "../state/types";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { Do } from "../input";
import { Pending, useFinding } from "../Pending";

const Findings = ({ speedup, mechanisms, samples, title }: Behaviour & { title: string }): ReactNode => (
  <>
    <p>
      Runs <b>{speedup.toFixed(2)}×</b> as fast <span className="faint">(a rough timing)</span>
    </p>
    {mechanisms.length > 0 && (
      <table className="mechanisms">
        <thead>
          <tr>
            <th colSpan={2}>Heads</th>
            <th>Best score</th>
          </tr>
        </thead>
        <tbody>
          {mechanisms.map((found) => (
            <tr key={found.kind}>
              <td>{kindText(found)}</td>
              <td className={found.removed.length || found.weakened.length ? "warning" : "faint"}>{lossText(found)}</td>
              <td>
                {found.best_before.toFixed(2)} → {found.best_after.toFixed(2)}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    )}
    {samples.length > 0 && (
      <table className="samples">
        <thead>
          <tr>
            <th>Original</th>
            <th>{title}</th>
          </tr>
        </thead>
        <tbody>
          {samples.map(({ prompt, original, pruned }, index) => (
            <tr key={index}>
              {[original, pruned].map((text, side) => (
                <td key={side} dir="auto">
                  <span className="faint">{oneLine([prompt])}</span>
                  {oneLine([text])}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    )}
  </>
);

export function Evaluation({ bench }: { bench: Bench }): ReactNode {
  const question = planQuestion(bench, "evaluate");
  const finding = useFinding(question);
  const requested = useSelect((state) => state.prune.requested.includes(keyOf(state, question)));
  const { busy, status } = useFields("busy", "status");
  const { behaviour, quality } = resultOf(finding) ?? {};
  const distilling = useSelect((state) => isDistilling(state, bench));
  const empty = !bench.plan.drop.length;
  return (
    <section aria-label="Evaluation">
      <header className="trials">
        <h2>Try it</h2>
        <Do line="prune evaluate" disabled={empty || requested || distilling}>
          Evaluate
        </Do>
        <Do line="prune open explore" disabled={empty || busy !== null}>
          {busy ? `${busy.label}…` : "Open in Explore"}
        </Do>
        {status?.model?.traits.generates && (
          <Do line="prune open chat" disabled={empty}>
            Open in Chat
          </Do>
        )}
      </header>
      {behaviour ? (
        <>
          <Findings {...behaviour} title={question.distill ? "Distilled" : "Pruned"} />
          <p className="faint note">{quality?.evidence.caveat}</p>
        </>
      ) : requested ? (
        <Pending finding={finding} doing="Running both models" stops="evaluation" />
      ) : (
        <p className="faint">Evaluate sets samples side by side, times both models, and says which known heads went.</p>
      )}
    </section>
  );
}
