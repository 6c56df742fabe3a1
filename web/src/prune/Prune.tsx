/** The Prune workspace: the stack with its scores, the tray, and the export drawer. */

import { type ReactNode, useMemo } from "react";

import { AgentStatus } from "../agent/AgentStatus";
import { HandControl } from "../hand/HandControl";
import { scaleOf, SCORE_NAMES } from "./picture/damage";
import { benchOf, scoresOf } from "./state/select";
import { type Bench, SCORES } from "./state/types";
import { Action } from "../shell/widgets/controls";
import { NeedsModel } from "../shell/widgets/NeedsModel";
import { Placeholder } from "../shell/Placeholder";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Cards } from "./Cards";
import { Drawer } from "./Drawer";
import { Do } from "./input";
import { ScoreLegend } from "./ScoreLegend";
import { Stack } from "./Stack";

const Instead = ({ title, children }: { title: string; children?: ReactNode }): ReactNode => (
  <div className="stage">
    <div className="placeholder" role="status">
      <h2>{title}</h2>
      {children}
    </div>
  </div>
);

function Workbench({ bench }: { bench: Bench }): ReactNode {
  const [kind, palette] = useSelect((state) => [state.prune.score, state.display.palette] as const);
  const scores = useSelect(scoresOf);
  const scale = useMemo(() => scores && scaleOf(kind, scores, palette), [kind, scores, palette]);
  return (
    <>
      <div className="prune-tools row wrap">
        <div className="segments" role="group" aria-label="Score">
          {SCORES.map((each) => (
            <Do key={each} line={`prune score ${SCORE_NAMES[each].word}`} pressed={each === kind}>
              {SCORE_NAMES[each].title}
            </Do>
          ))}
        </div>
        <span className="grow" />
        <AgentStatus />
        <HandControl />
      </div>
      <div className="stage prune-stage">
        <Stack key={bench.subject.fingerprint} bench={bench} score={scores?.score ?? null} scale={scale}>
          <Cards bench={bench} />
        </Stack>
        {bench.exportOpen && <Drawer bench={bench} />}
      </div>
      <ScoreLegend bench={bench} kind={kind} scale={scale} />
    </>
  );
}

export function Prune(): ReactNode {
  const state = useFields("connection", "status", "prunable", "benchProblem", "prune");
  const { connection, status, prunable, benchProblem } = state;
  const bench = benchOf(state);
  if (bench) return <Workbench bench={bench} />;
  if (connection === "replay") return <NeedsModel name="Prune" because="pruning measures the model itself" />;
  if (!status?.model || status.loading || connection !== "open") return <Placeholder />;
  if (prunable?.problem && prunable.fingerprint === status.model.fingerprint) {
    return (
      <Instead title="This model can't be pruned">
        <p>That is because {prunable.problem}. Choose another model at the top of the page.</p>
        <Action line="workspace explore">Back to Explore</Action>
      </Instead>
    );
  }
  if (!benchProblem) return <Instead title="Reading the model's layers…" />;
  return (
    <Instead title="The layers couldn't be read">
      <p>{benchProblem}</p>
      <Do line="prune retry">Try again</Do>
    </Instead>
  );
}
