/** The lenses that there are, where they came from, and how to get a better one. */

import type { ReactNode } from "react";

import { FIT_PROMPTS } from "../commands/lenses";
import { fittedOn } from "../../charts/words";
import { underWay } from "../../api/jobs";
import type { JobStatus, Status } from "../../api/messages.generated";
import { lensesOf, readerOf } from "../state/select";
import { Action } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

const timeLeft = (seconds: number): string =>
  seconds < 90
    ? `${Math.ceil(seconds)} s`
    : seconds < 5400
      ? `${Math.round(seconds / 60)} min`
      : `${(seconds / 3600).toFixed(1)} h`;

function Fitting(fit: JobStatus): ReactNode {
  const { subject: lens, state, done, total, seconds_left, detail, error_code } = fit;
  const interrupted = error_code === "Interrupted";
  const [error, ending] = interrupted ? [null, "was interrupted"] : [fit.error, fit.error ? "failed" : "was stopped"];
  const progress = `${Math.floor(done)} of ${total} prompts`;
  if (state === "complete") return <p className="faint">The fit is complete. {detail}</p>;
  return (
    <div className="fitting" role="status">
      <div className="row">
        <progress className="grow" aria-label={`Fitting the ${lens} lens`} value={done / (total ?? 1)} />
        {underWay(fit) ? (
          <Action line="lens cancel">Stop</Action>
        ) : (
          <Action line={`lens fit ${lens} --prompts ${total}`}>Resume</Action>
        )}
      </div>
      <p className={error ? "problem" : "faint"}>
        {underWay(fit) ? `Fitting: ${progress}` : `The fit ${ending} at ${progress}`}
        {seconds_left === null ? "" : `, about ${timeLeft(seconds_left)} left`}.{" "}
        {error ?? (underWay(fit) ? detail : "Fitting again goes on from here.")}
      </p>
    </div>
  );
}

function Offers({ lenses, published_lens, fit }: Status): ReactNode {
  const { fetchingLens } = useFields("fetchingLens");
  if (fetchingLens)
    return (
      <p className="row" role="status">
        Downloading the published lens… <progress className="grow" />
      </p>
    );
  const unfinished = fit && fit.state !== "complete" ? fit.subject : null;
  const missing = (["jacobian", "tuned"] as const).filter(
    (id) => id !== unfinished && !lenses.some((lens) => lens.id === id),
  );
  return (
    <div className="row wrap">
      {published_lens && (
        <Action line="lens fetch" className="primary">
          Download the published lens
        </Action>
      )}
      {missing.map((id) => (
        <Action key={id} line={`lens fit ${id} --prompts ${FIT_PROMPTS}`} disabled={underWay(fit)}>
          Fit a {id === "jacobian" ? "Jacobian" : id} lens
        </Action>
      ))}
    </div>
  );
}

export function LensCard(): ReactNode {
  const state = useFields("chat", "heard", "status", "connection");
  const { status } = state;
  const lenses = lensesOf(state);
  if (!lenses.length) return null;
  // Fitting and fetching are for the current model, whose lenses these may not be.
  const ofCurrent = readerOf(state)?.handle === status?.model?.fingerprint;
  const live = state.connection === "open" && status?.lenses.length && ofCurrent ? status : null;
  return (
    <section aria-label="Lenses">
      <h2>Lenses</h2>
      {live && lenses.every(({ id }) => id === "logit") && (
        <p>This model has only the logit lens, which reads early and middle layers poorly.</p>
      )}
      {live?.fit && <Fitting {...live.fit} />}
      {live && <Offers {...live} />}
      {live?.lens_problem && <p className="problem">{live.lens_problem}</p>}
      {lenses.map((lens) => (
        <p key={lens.id} className="small-print">
          {lens.title}, {fittedOn(lens)}. <span className="faint">{lens.origin}</span>
        </p>
      ))}
      {live && !live.chat && (
        <p className="faint small-print">
          This model has no chat template: a reply is plain continuation of the joined text.
        </p>
      )}
    </section>
  );
}
