/** What the colours mean, what they were measured on, and what they don't show. */

import type { ReactNode } from "react";

import { evidenceText, SCORE_NAMES } from "./picture/damage";
import type { Scale } from "../charts/scale";
import { SAMPLED } from "./state/acting";
import { keyOf, resultOf, scoresQuestion } from "./state/select";
import type { Bench, ScoreKind } from "./state/types";
import { neededMeasurements } from "./state/needs";
import { ColourBar } from "../shell/widgets/ColourBar";
import { useSelect } from "../shell/widgets/useFields";
import { Do } from "./input";
import { Pending, useFinding } from "./Pending";

/** No figure stands in for a score that isn't known, so the stack is grey meanwhile. */
function Unmeasured({ bench, kind }: { bench: Bench; kind: ScoreKind }): ReactNode {
  const question = scoresQuestion(bench, kind);
  const finding = useFinding(question);
  const [needed, stopped] = useSelect((state) => {
    const key = keyOf(state, question);
    return [neededMeasurements(state).has(key), state.prune.damageStopped === key];
  });
  const subject = kind === "damage" && bench.plan.drop.length ? " for this plan" : "";
  const sampling = bench.corpus.source === SAMPLED ? ", on text that the model first writes" : "";
  const doing = `Measuring ${SCORE_NAMES[kind].title}${subject}${sampling}`;
  if (needed) return <Pending finding={finding} doing={doing} stops={kind === "damage" ? kind : undefined} />;
  return (
    <>
      <span>
        Damage isn't known{subject}. {stopped ? "Its scan was stopped." : "It is measured after the work under way."}
      </span>
      <Do line="prune score damage" className="primary">
        Measure it
      </Do>
    </>
  );
}

export function ScoreLegend({ bench, kind, scale }: { bench: Bench; kind: ScoreKind; scale: Scale | null }): ReactNode {
  const evidence = resultOf(useFinding(scoresQuestion(bench, kind)))?.scores?.evidence;
  if (!evidence) {
    return (
      <div className="legend score-legend">
        <Unmeasured bench={bench} kind={kind} />
      </div>
    );
  }
  const { model, revision, corpus_digest, caveat, self_sampled } = evidence;
  const scope = !bench.plan.drop.length
    ? ""
    : kind === "damage"
      ? "On top of the plan, unhealed. "
      : "Before pruning. ";
  return (
    <div className="legend score-legend">
      {scale && <ColourBar scale={scale} />}
      <div className="grow">
        <p
          className="clip"
          title={`${model}, revision ${revision ?? "unknown"}; ${evidence.corpus}, digest ${corpus_digest}`}
        >
          {self_sampled && <span className="chip warning">self-sampled</span>}
          {scope}On {evidenceText(evidence)}{" "}
          <span className="faint">
            · digest {corpus_digest.slice(0, 8)}
            {revision && ` · revision ${revision.slice(0, 8)}`}
          </span>
        </p>
        <p className="faint caveat">{caveat}</p>
      </div>
    </div>
  );
}
