/** Parts as rows that select them: each with its token, its reading and a bar for its figure. */

import type { ReactNode } from "react";

import type { WhyPart, WhyReport } from "../../api/messages.generated";
import { printable, signed, visible } from "../../charts/text";
import { Action } from "../../shell/widgets/controls";
import { useSelect } from "../../shell/widgets/useFields";
import { largest, signColour } from "../colours";
import { selectLine } from "../lines";
import { gistOf, partName, unitOf, wordOf } from "../names";
import { hoverNode } from "../state/hover";
import { nodesOf } from "../state/nodes";
import { removedParts } from "../state/select";

export interface Listed {
  part: WhyPart;
  score: number | null;
}

function Row({ part, score, most, report }: Listed & { most: number; report: WhyReport }): ReactNode {
  const name = partName(part);
  const node = nodesOf(report).get(name);
  const [hovered, removed] = useSelect((state) => [
    state.whyHover === name,
    state.workspace === "explore" && removedParts(state).has(name),
  ]);
  const token = part.kind === "answer" ? report.question.target : (report.tokens[part.position] ?? "");
  const caption = printable(node?.reading?.caption ?? "");
  const gist = node ? gistOf(node) : "";
  return (
    <li onPointerEnter={() => hoverNode(name)} onPointerLeave={() => hoverNode(null)}>
      <Action
        line={selectLine(name)}
        disabled={!node}
        className={`why-part${hovered ? " hovered" : ""}${removed ? " removed" : ""}`}
      >
        <span className="mono clip address">{part.kind === "token" ? `token ${part.position}` : unitOf(part)}</span>
        <span className="clip faint" title={`token ${part.position} ${visible(token)}`}>
          {wordOf(token)}
        </span>
        <span className={gist ? "clip gist" : "clip faint"} title={caption}>
          {caption}
        </span>
        <span className="mono figure">
          {score === null ? "…" : signed(score, 2)}
          <i style={{ width: `${(100 * Math.abs(score ?? 0)) / most}%`, background: signColour(score ?? 0) }} />
        </span>
      </Action>
    </li>
  );
}

interface Props {
  title: string;
  /** What the figures are. */
  figure?: string;
  parts: Listed[];
  report: WhyReport;
  note?: string;
  /** How many show until more are asked for. */
  first?: number;
}

export function PartList({ title, figure = "score", parts, report, note, first = 8 }: Props): ReactNode {
  if (!parts.length) return null;
  const most = largest(parts.map(({ score }) => score ?? 0));
  const rows = (some: Listed[]) => (
    <ol className="why-parts">
      {some.map(({ part, score }) => (
        <Row key={partName(part)} part={part} score={score} most={most} report={report} />
      ))}
    </ol>
  );
  return (
    <section aria-label={title}>
      <div className="why-part heading faint">
        <h2 className="clip">{title}</h2>
        <span>at</span>
        <span>reading</span>
        <span className="figure">{figure}</span>
      </div>
      {rows(parts.slice(0, first))}
      {parts.length > first && (
        <details>
          <summary className="faint">{parts.length - first} more</summary>
          {rows(parts.slice(first))}
        </details>
      )}
      {note && <p className="faint why-small">{note}</p>}
    </section>
  );
}
