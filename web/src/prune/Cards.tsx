/** The measured cost of the plan, and of what is held or proposed. Each figure is looked up by its own plan. */

import type { ChangeEvent, ReactNode } from "react";

import { count, damageOf, evidenceText, topName } from "./picture/damage";
import { number, percent, printable } from "../charts/text";
import type { Quality } from "../api/messages.generated";
import { layersText } from "./state/reducer";
import { planQuestion, planWithout, resultOf } from "./state/select";
import type { Bench } from "./state/types";
import { continuesText, givesWords } from "../shell/state/traits";
import { useSelect } from "../shell/widgets/useFields";
import { Do, lastActor, perform } from "./input";
import { Pending, useFinding } from "./Pending";

function change({ perplexity, original_perplexity }: Quality): string {
  const ratio = (perplexity ?? NaN) / (original_perplexity ?? NaN);
  if (!Number.isFinite(ratio)) return "";
  return ratio >= 2 ? `×${number(ratio, 2)}` : `${ratio < 1 ? "−" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
}

const Figures = ({ quality }: { quality: Quality }): ReactNode => (
  <>
    <p className="headline" title={quality.evidence.caveat}>
      {quality.evidence.n_texts ? (
        <>
          <span className="faint">{damageOf(quality).title}</span>
          <b data-figure="damage">{number(damageOf(quality).value, 3)}</b>
        </>
      ) : (
        <>
          <span className="faint">Perplexity {number(quality.original_perplexity, 3)} →</span>
          <b data-figure="perplexity">{number(quality.perplexity, 3)}</b>
          <span>{change(quality)}</span>
        </>
      )}
    </p>
    <dl className="tally">
      {!quality.evidence.n_texts && (
        <>
          <dt>KL, nats</dt>
          <dd>{number(quality.kl, 3)}</dd>
        </>
      )}
      {quality.top1_agreement !== null && (
        <>
          <dt>Same top {topName(quality)}</dt>
          <dd>{percent(quality.top1_agreement)}</dd>
        </>
      )}
      <dt>Parameters</dt>
      <dd title={`of ${count(quality.original_n_parameters)}`}>{count(quality.n_parameters)}</dd>
    </dl>
    <p className="faint note">
      On {evidenceText(quality.evidence)}
      {quality.held_out ? "" : ", which the plan was made on"}.
    </p>
  </>
);

function PlanCard({ bench }: { bench: Bench }): ReactNode {
  const { plan, subject } = bench;
  const finding = useFinding(plan.drop.length ? planQuestion(bench, "measure") : null);
  const result = resultOf(finding);
  const healable = useSelect(({ status }) => continuesText(status?.model) || !givesWords(status?.model));
  const toggle = ({ target }: ChangeEvent<HTMLInputElement>) => {
    perform(`prune heal ${plan.heal ? "off" : "on"}`);
    if (lastActor() !== "key") target.blur(); // or it would keep the stack's keys
  };
  return (
    <section className="card" aria-label="Damage of the plan" aria-live="polite">
      <div className="row wrap">
        <h2 className="grow">
          {subject.layers - plan.drop.length} of {subject.layers} layers
        </h2>
        {(healable || plan.heal) && (
          <label className="row" title="Repair each cut by linear regression, on other text than is measured">
            <input type="checkbox" checked={plan.heal} onChange={toggle} />
            Heal the cuts
          </label>
        )}
      </div>
      {!plan.drop.length && (
        <p className="faint">
          Lift a layer out of the stack, and what that costs is measured here. The short bars are the first to try.
        </p>
      )}
      {plan.drop.length > 0 && <Pending finding={finding} doing={plan.heal ? "Healing and measuring" : "Measuring"} />}
      {result?.quality && <Figures quality={result.quality} />}
      {result?.notices.map((notice) => (
        <p key={notice} className="note warning">
          {notice}
        </p>
      ))}
    </section>
  );
}

/** The plan with `layers` gone as well. */
function IfRemoved({ bench, layers }: { bench: Bench; layers: readonly number[] }): ReactNode {
  const plan = planWithout(bench, layers);
  const finding = useFinding(plan && planQuestion(bench, "measure", plan));
  const quality = resultOf(finding)?.quality;
  if (!plan) return <p className="warning">No layer would be left, so this can't be done.</p>;
  if (!quality) return <Pending finding={finding} doing="Measuring" />;
  return (
    <p title={`On ${evidenceText(quality.evidence)}`}>
      {quality.evidence.n_texts ? (
        <>
          <span className="faint">{damageOf(quality).title}:</span> <b>{number(damageOf(quality).value, 3)}</b>
        </>
      ) : (
        <>
          <span className="faint">Perplexity would be</span> <b>{number(quality.perplexity, 3)}</b> ({change(quality)})
        </>
      )}
    </p>
  );
}

export function Cards({ bench }: { bench: Bench }): ReactNode {
  const { held, proposal } = bench;
  return (
    <>
      <PlanCard bench={bench} />
      {held && (
        <section className="card tentative" aria-label="Held layer">
          <h2>If layer {held.layer} goes</h2>
          <IfRemoved bench={bench} layers={[held.layer]} />
        </section>
      )}
      {proposal && !held && (
        <section className="card tentative" aria-label="Proposal">
          <h2>
            {proposal.by === "agent" ? "The agent proposes" : "Proposed"}: remove {layersText(proposal.layers)}
          </h2>
          <IfRemoved bench={bench} layers={proposal.layers} />
          <div className="row">
            {/* A press that began on one proposal doesn't accept the next. */}
            <Do key={proposal.layers.join()} line="prune accept" className="primary">
              Accept
            </Do>
            <Do line="prune dismiss">Dismiss</Do>
          </div>
          {proposal.reason && (
            <p className="faint note" dir="auto">
              {proposal.by === "agent" && "It says: "}
              {printable(proposal.reason)}
            </p>
          )}
        </section>
      )}
    </>
  );
}
