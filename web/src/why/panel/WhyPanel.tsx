/** The side panel while Why is on. It leads with the answer, and keeps the workspace's own panel behind a tab. */

import { type ReactNode, useEffect, useRef } from "react";

import type { Notice, WhyReport } from "../../api/messages.generated";
import { printable } from "../../charts/text";
import { Action } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { Invitation } from "../Asking";
import { selectLine } from "../lines";
import { groupKey, partName, titleOf } from "../names";
import { culpritsOf, nodesOf } from "../state/nodes";
import { askedInView, groupsOf, isWorking } from "../state/select";
import type { Asked, Progress } from "../state/types";
import { LitText } from "./LitText";
import { GroupInspector, NodeInspector } from "./NodeInspector";
import { PartList } from "./PartList";
import { Bars, Now, Removal, UnderEdits } from "./Proof";
import { EarlierWhys, OtherQuestions, RivalPicker } from "./Questions";

const NEXT = {
  scores: "Testing",
  proof: "Tracing",
  graph: "Naming",
  names: "Finishing",
};

/** One line in the row of tabs, so that nothing moves as it comes and goes. */
function Working({ progress }: { progress: Progress | undefined }): ReactNode {
  const { connection } = useFields("connection");
  if (connection === "lost") return <span className="faint clip">Waiting for the server…</span>;
  return (
    <>
      <span className="why-working faint clip" role="status" title={progress?.detail}>
        {progress?.report ? NEXT[progress.report.stage] : "Scoring"}…
      </span>
      <Action line="why stop" className="small">
        Stop
      </Action>
    </>
  );
}

/** The job of a why is complete even if a later stage failed, and a notice then says so. */
const isFailure = ({ code }: Notice): boolean => code === "stage_failed";

function Ended({ progress: { state, detail, report } }: { progress: Progress }): ReactNode {
  const { connection } = useFields("connection");
  const problem = state === "failed" ? detail : state === "complete" && report?.notices.find(isFailure)?.text;
  if (!problem && state !== "cancelled") return null;
  const stopped = report ? "Stopped before the end. This is what it had found." : "Stopped before it had an answer.";
  return (
    <div className={problem ? "why-ended problem" : "why-ended"} role={problem ? "alert" : "status"}>
      <p className="grow">{problem || stopped}</p>
      {connection !== "replay" && <Action line="why again">{problem ? "Try again" : "Go on"}</Action>}
    </div>
  );
}

function Sentences({ report, working }: { report: WhyReport; working: boolean }): ReactNode {
  const [loud, quiet] = [true, false].map((kind) =>
    report.notices.filter((each) => each.prominent === kind && !isFailure(each)),
  );
  return (
    <section aria-label="In short">
      <p className={working ? "why-sentences growing" : "why-sentences"}>{report.sentences.map(printable).join(" ")}</p>
      {loud?.map(({ text }) => (
        <p key={text} className="why-notice">
          {printable(text)}
        </p>
      ))}
      {quiet?.map(({ text }) => (
        <p key={text} className="faint why-small">
          {printable(text)}
        </p>
      ))}
    </section>
  );
}

function Answer({ asked, progress, report }: { asked: Asked; progress: Progress; report: WhyReport }): ReactNode {
  const { loaded, workspace, connection } = useFields("loaded", "workspace", "connection");
  const [working, live, groups] = [isWorking(progress), connection !== "replay", groupsOf(asked, report)];
  const info = workspace === "explore" ? loaded?.info : undefined;
  const others = report.neurons.filter(({ part }) => !nodesOf(report).get(partName(part))?.culprit);
  return (
    <>
      <section aria-label="Answer" className="why-lead">
        <header>
          <h2 dir="auto">{titleOf(report)}</h2>
          {live && !report.question.part && report.question.likeliest.length > 1 && <RivalPicker report={report} />}
        </header>
        <UnderEdits asked={asked} />
        <Ended progress={progress} />
        <LitText
          key={asked.number}
          report={report}
          image={info?.image ?? null}
          wordless={info?.model.traits.reads_text === false}
        />
        <Bars report={report} working={working} />
        <Now asked={asked} report={report} />
        <div className="row wrap why-actions">
          {workspace === "chat" && (
            <Action line="why view model" className="primary why-main">
              See the circuit in 3D
            </Action>
          )}
          <Removal asked={asked} report={report} working={working} />
        </div>
      </section>
      <Sentences report={report} working={working && !report.proof} />
      <PartList
        title="Culprits"
        parts={culpritsOf(report)}
        report={report}
        note="The most needed come first. They were found by removal; a score is only a linear estimate."
      />
      {groups.length > 0 && (
        <section aria-label="Groups">
          <div className="row wrap">
            <h2>Groups</h2>
            {groups.map(({ name, nodes }) => (
              <Action key={name} line={selectLine(groupKey(name))}>
                {printable(name)} <span className="faint">{nodes.length}</span>
              </Action>
            ))}
          </div>
        </section>
      )}
      <PartList title="Top heads" parts={report.heads} report={report} first={4} />
      <PartList title={report.proof?.found ? "Other parts" : "Top parts"} parts={others} report={report} first={4} />
      {live && <OtherQuestions asked={asked} report={report} />}
    </>
  );
}

function Question({ asked, progress }: { asked: Asked; progress: Progress | undefined }): ReactNode {
  const { why } = useFields("why");
  const report = progress?.report;
  if (!report)
    return (
      <section aria-label="Answer" className="why-lead">
        <header>
          <h2>{asked.title || "Why?"}</h2>
        </header>
        {progress && <Ended progress={progress} />}
        {isWorking(progress) &&
          ["text", "bars"].map((name) => <div key={name} className={`why-waiting why-blank ${name}`} />)}
      </section>
    );
  const groups = groupsOf(asked, report);
  const [node, group] = [nodesOf(report).get(why.node ?? ""), groups.find(({ name }) => groupKey(name) === why.node)];
  if (!node && !group) return <Answer asked={asked} progress={progress} report={report} />;
  const now = <Now asked={asked} report={report} />;
  return (
    <>
      <Action line="why node off" hint="Esc" className="why-back clip">
        ← {titleOf(report)}
      </Action>
      {node && (
        <NodeInspector node={node} groups={groups} working={isWorking(progress)} report={report}>
          {now}
        </NodeInspector>
      )}
      {group && (
        <GroupInspector group={group} report={report}>
          {now}
        </GroupInspector>
      )}
    </>
  );
}

interface Props {
  /** The title of the workspace's own panel. */
  other: string;
  children: ReactNode;
  /** What follows the answer, such as examples. */
  after?: ReactNode;
}

export function WhyPanel({ other, children, after }: Props): ReactNode {
  const [{ why, whyAnswers, workspace }, asked] = [useFields("why", "whyAnswers", "workspace"), useSelect(askedInView)];
  const tabs = useRef<HTMLDivElement>(null);
  useEffect(() => void tabs.current?.parentElement?.scrollTo({ top: 0 }), [asked?.number, why.node, why.panel]);
  if (!why.on || (!asked && workspace === "chat")) return children;
  const progress = asked && whyAnswers[asked.number];
  const parent = why.asked.find(({ number }) => number === asked?.parent);
  return (
    <>
      <div className="why-tabs row" ref={tabs}>
        <Action line="why panel why" pressed={why.panel === "why"} className="tab">
          Why
        </Action>
        <Action line="why panel numbers" pressed={why.panel === "numbers"} className="tab">
          {other}
        </Action>
        <span className="grow" />
        {asked && isWorking(progress) && <Working progress={progress} />}
        <Action line="why off" className="small" label="Close Why">
          ✕
        </Action>
      </div>
      {why.panel === "numbers" ? (
        children
      ) : (
        <div className="why" role="region" aria-label="Why">
          {parent && !why.node && (
            <Action line="why back" hint="Backspace" className="why-back clip">
              ← {parent.title}
            </Action>
          )}
          {asked ? <Question asked={asked} progress={progress} /> : <Invitation />}
          {!why.node && <EarlierWhys />}
          {!why.node && after}
        </div>
      )}
    </>
  );
}
