/** Training the pruned model on a budget of tokens, with its curve as it goes. */

import { type ReactNode, useState } from "react";

import type { CurvePoint } from "../../api/messages.generated";
import { number } from "../../charts/text";
import { Curve } from "../../probe/pictures/Curve";
import { continuesText } from "../../shell/state/traits";
import { useSelect } from "../../shell/widgets/useFields";
import { Do, perform } from "../input";
import { Pending, useFinding } from "../Pending";
import { count, evidenceText } from "../picture/damage";
import { SAMPLED } from "../state/acting";
import { budgetOf, distillQuestion, keyOf, resultOf } from "../state/select";
import { type Bench, MOST_TOKENS } from "../state/types";

const spelled = (tokens: number): string => Math.round(tokens).toLocaleString("en");

const Chart = ({ curve }: { curve: CurvePoint[] }): ReactNode => (
  <Curve
    across="tokens trained on"
    up="held-out KL from the whole model, nats"
    points={curve.map(({ tokens, kl, perplexity, original_perplexity }) => ({
      x: tokens,
      label: count(tokens),
      value: kl,
      tip: [
        `${spelled(tokens)} tokens`,
        `KL ${number(kl, 3)}`,
        `perplexity ${number(perplexity, 3)}, whole ${number(original_perplexity, 3)}`,
      ],
      line: "",
      selected: curve.every((other) => kl <= other.kl),
    }))}
  />
);

function Budget({ bench }: { bench: Bench }): ReactNode {
  const [typed, setTyped] = useState<string | null>(null);
  const tokens = typed ?? String(budgetOf(bench));
  const resumes = bench.distill?.stopped && tokens === String(bench.distill.tokens);
  return (
    <form className="row" onSubmit={(event) => (event.preventDefault(), perform(`prune distill ${tokens}`))}>
      <h2 className="grow">Distil</h2>
      <label className="row faint">
        <input
          type="number"
          className="budget"
          required
          min={2 * bench.corpus.window}
          max={MOST_TOKENS}
          value={tokens}
          onChange={({ target }) => setTyped(target.value)}
        />
        tokens
      </label>
      <button type="submit" disabled={!bench.plan.drop.length}>
        {resumes ? "Resume" : "Start"}
      </button>
    </form>
  );
}

export function Distilling({ bench }: { bench: Bench }): ReactNode {
  const question = distillQuestion(bench);
  const finding = useFinding(question);
  const drawn = useSelect((state) => (question && state.curve?.key === keyOf(state, question) ? state.curve : null));
  const possible = useSelect(({ status }) => continuesText(status?.model));
  const { distill, corpus, plan } = bench;
  const active = distill?.stopped === false;
  const { distillation, quality, notices } = (active && resultOf(finding)) || {};
  const curve = distillation?.curve ?? drawn?.points;
  if (!possible) return null;
  return (
    <section aria-label="Distillation" className="distilling">
      {active ? (
        <header>
          <h2>{distillation ? `Distilled on ${spelled(distillation.trained_tokens ?? 0)} tokens` : "Distilling"}</h2>
          {finding && finding.state !== "running" && <Do line="prune distill off">Set aside</Do>}
        </header>
      ) : (
        <Budget bench={bench} />
      )}
      {active && (
        <Pending
          finding={finding}
          doing={
            finding?.state === "running" && finding.result && finding.total
              ? `${spelled(finding.done)} of ${spelled(finding.total)} tokens`
              : `${plan.heal ? "Healing and reading" : "Reading"} the text`
          }
          stops="distillation"
        />
      )}
      {curve && <Chart curve={curve} />}
      {quality && (
        <p>
          Perplexity <b data-figure="distilled">{number(quality.perplexity, 3)}</b>, KL {number(quality.kl, 3)}{" "}
          <span className="faint">
            on {evidenceText(quality.evidence)}. Evaluate, Your pairs and Export now use this model. The stack's
            figures, Explore and Chat are of the cuts alone.
          </span>
        </p>
      )}
      {notices?.map((notice) => (
        <p key={notice} className="note warning">
          {notice}
        </p>
      ))}
      {distill?.stopped && <p className="faint">Stopped. Until it is resumed and ends, the plan is not distilled.</p>}
      {!distill && (
        <p className="faint">
          Train what is left to predict as the whole model does. {!plan.heal && "It goes further from healed cuts. "}
          {corpus.source === SAMPLED && "Choose a text first: sampling this much takes far longer than training on it."}
        </p>
      )}
    </section>
  );
}
