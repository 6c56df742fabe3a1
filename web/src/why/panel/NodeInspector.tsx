/** One node or group of a why: its numbers, its reading, its edges, and the buttons that test it. */

import { type ReactNode, useState } from "react";

import type { HeadStory, NodeGroup, PartReading, WhyReport } from "../../api/messages.generated";
import { number, oneLine, percent, printable, quote, signed, visible } from "../../charts/text";
import { Writes } from "../../explore/panel/Writes";
import { joined } from "../../features/units";
import { Action, submitting } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { MOST_GROUP_CHARACTERS } from "../commands/grouping";
import { groupBy } from "../graph/graph";
import { selectLine, spelled, whyTokenLine } from "../lines";
import { chance, groupKey, isEditable, partName, quoted, unitOf } from "../names";
import { type Known, nodesOf } from "../state/nodes";
import { removedParts } from "../state/select";
import { shareText } from "./LitText";
import { type Listed, PartList } from "./PartList";

function Reading({ reading, working }: { reading: PartReading | null; working: boolean }): ReactNode {
  if (!reading) return working && <section className="faint">Reading what it writes…</section>;
  const { label, examples, examples_from, examples_weak } = reading;
  return (
    <section aria-label="Reading">
      {label && <p>Labelled “{printable(label)}”</p>}
      <h3>Writes</h3>
      <Writes reading={reading} />
      {examples.length > 0 && (
        <>
          <h3>
            Most active on{" "}
            <span className="faint">{examples_from === "index" ? "from an index" : "from a quick scan"}</span>
          </h3>
          {examples_weak && <p>Nothing in that text came near its activation here, so these say little.</p>}
          <ol className="examples">
            {examples.map(({ tokens, peak, activation }, at) => (
              <li key={at}>
                <span className="figure">{number(activation, 3)}</span>
                <span className="before">
                  <span>{oneLine(tokens.slice(0, peak).map(joined))}</span>
                </span>
                <span className="after">
                  <mark>{oneLine(tokens.slice(peak, peak + 1))}</mark>
                  <span>{oneLine(tokens.slice(peak + 1).map(joined))}</span>
                </span>
              </li>
            ))}
          </ol>
        </>
      )}
    </section>
  );
}

function Story({ story, report }: { story: HeadStory; report: WhyReport }): ReactNode {
  const tokenAt = (position: number) => report.tokens[position] ?? "";
  const first = story.read[0] && quoted(tokenAt(story.read[0].position));
  return (
    <>
      <section aria-label="What it read">
        <div className="why-read faint">
          <h2>What it read</h2>
          <span>attention</span>
          <span>score</span>
        </div>
        {story.read.map(({ position, weight, score }) => (
          <Action key={position} line={selectLine(`token@${position}`)} className="link why-read">
            <span className="clip">
              {visible(tokenAt(position))} <span className="faint">at {position}</span>
            </span>
            <span>{percent(weight)}</span>
            <span>{signed(score, 3)}</span>
          </Action>
        ))}
      </section>
      {first && (story.query_causes.length > 0 || story.key_causes.length > 0) && (
        <p className="why-aside faint">What made it look at {first}, and not at other tokens:</p>
      )}
      <PartList title="Its query" figure="log-odds" parts={story.query_causes} report={report} first={4} />
      <PartList title="The keys" figure="log-odds" parts={story.key_causes} report={report} first={4} />
    </>
  );
}

/** Edges between these parts and the rest, summed by their other end. */
function Edges({ names, report }: { names: string[]; report: WhyReport }): ReactNode {
  const parts = new Map(report.diagram?.nodes.map(({ id, part }) => [id, part]));
  const inside = (id: string) => names.some((name) => nodesOf(report).get(name)?.id === id);
  const ends = (own: "source" | "target", other: "source" | "target"): Listed[] => {
    const crossing = report.diagram?.edges.filter((edge) => inside(edge[own]) && !inside(edge[other])) ?? [];
    const summed = [...groupBy(crossing, (edge) => edge[other])].flatMap(([id, edges]) => {
      const part = parts.get(id);
      return part ? { part, score: edges.reduce((sum, { effect }) => sum + effect, 0) } : [];
    });
    return summed.sort((a, b) => Math.abs(b.score) - Math.abs(a.score));
  };
  return (
    <>
      <PartList title="Reads from" figure="effect" parts={ends("target", "source")} report={report} first={5} />
      <PartList title="Passes to" figure="effect" parts={ends("source", "target")} report={report} first={5} />
    </>
  );
}

function NameForm({
  label,
  button,
  lineFor,
}: {
  label: string;
  button: string;
  lineFor(name: string): string;
}): ReactNode {
  const [name, setName] = useState("");
  const submit = submitting(name.trim() !== "" && lineFor(quote(name.trim())));
  return (
    <form className="row" onSubmit={(event) => (submit(event), setName(""))}>
      <input
        className="grow"
        aria-label={label}
        placeholder={label}
        maxLength={MOST_GROUP_CHARACTERS}
        value={name}
        onChange={({ target }) => setName(target.value)}
      />
      <button type="submit" disabled={!name.trim()}>
        {button}
      </button>
    </form>
  );
}

function Grouping({ name, groups }: { name: string; groups: NodeGroup[] }): ReactNode {
  return (
    <section aria-label="Group">
      {groups.length > 0 && (
        <div className="row wrap">
          <span className="faint">In group</span>
          {groups.map((group) => {
            const member = group.nodes.includes(name);
            return (
              <Action
                key={group.name}
                line={`why ${member ? "ungroup" : "group"} ${quote(group.name)} ${name}`}
                pressed={member}
              >
                {printable(group.name)}
              </Action>
            );
          })}
        </div>
      )}
      <NameForm label="Name a new group" button="Group" lineFor={(quotedName) => `why group ${quotedName} ${name}`} />
    </section>
  );
}

function Tests({ subject, nodes }: { subject: string; nodes: Known[] }): ReactNode {
  const [{ busy, connection }, removed] = [useFields("busy", "connection"), useSelect(removedParts)];
  const parts = nodes.map(({ part }) => part).filter(isEditable);
  if (connection === "replay" || !parts.length) return null;
  const gone = parts.every((part) => removed.has(partName(part)));
  return (
    <>
      <Action line={`why remove ${subject}`} className="primary" disabled={busy !== null || gone}>
        {gone ? "Removed" : "Remove"}
      </Action>
      <div className="segments" role="group" aria-label="Scale">
        {[0.5, 2, -1].map((factor) => (
          <Action
            key={factor}
            line={`why scale ${factor} ${subject}`}
            label={`Scale ×${factor}`}
            disabled={busy !== null || gone}
          >
            ×{factor}
          </Action>
        ))}
      </div>
    </>
  );
}

function Figures({ node, report }: { node: Known; report: WhyReport }): ReactNode {
  const { part, score, activation, unexplained } = node;
  const figures = [
    score !== null && [`score, ${report.question.units}`, signed(score, 3)],
    part.kind === "token" && ["share", shareText(report.token_shares[part.position] ?? 0)],
    activation !== null &&
      part.layer !== null && [part.kind === "head" ? "size of its output" : "activation", number(activation, 3)],
    unexplained !== null && part.kind !== "token" && ["input unexplained", chance(unexplained)],
  ];
  return (
    <dl className="readings">
      {figures.map(
        (figure) =>
          figure && (
            <div key={figure[0]}>
              <dt>{figure[0]}</dt>
              <dd>{figure[1]}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

interface Props {
  report: WhyReport;
  /** The run's answer under its edits. */
  children: ReactNode;
}

export function NodeInspector({
  node,
  groups,
  working,
  report,
  children,
}: Props & { node: Known; groups: NodeGroup[]; working: boolean }): ReactNode {
  const { part, culprit, reading, story } = node;
  const [name, token] = [partName(part), quoted(report.tokens[part.position] ?? "")];
  const predicted = useSelect(
    ({ loaded }) =>
      part.position > 0 && !loaded?.info.model.traits.pooled && !loaded?.info.image?.positions.includes(part.position),
  );
  const titles: Record<string, string> = { token: `Token ${part.position}, ${token}`, answer: "The answer" };
  const drawn = report.diagram?.nodes.some(({ id }) => id === node.id) ?? true;
  return (
    <div className="inspector" role="region" aria-label="Node">
      <section>
        <header>
          <h2 className="accent">{titles[part.kind] ?? `${unitOf(part)} at ${token}`}</h2>
          {culprit && <span className="why-badge">culprit</span>}
          {isEditable(part) && part.kind !== "feature" && (
            <Action line={`why open ${name}`} className="small">
              Open at level 3
            </Action>
          )}
        </header>
        <Figures node={node} report={report} />
        <div className="row wrap">
          <Tests subject={name} nodes={[node]} />
          {isEditable(part) && <Action line={`why of ${name}`}>Why is it active?</Action>}
          {part.kind === "token" && predicted && <Action line={whyTokenLine(part.position)}>Why this token?</Action>}
        </div>
        {part.kind === "error" && <p className="faint">What the dictionary fails to reconstruct here.</p>}
        {!drawn && (
          <p className="faint">It isn't in the graph, so it has no edges{part.layer === null ? "" : " or reading"}.</p>
        )}
        {children}
      </section>
      {story && <Story story={story} report={report} />}
      {isEditable(part) && drawn && <Reading reading={reading} working={working} />}
      <Edges names={[name]} report={report} />
      {part.kind !== "answer" && <Grouping name={name} groups={groups} />}
    </div>
  );
}

export function GroupInspector({ group, report, children }: Props & { group: NodeGroup }): ReactNode {
  const nodes = group.nodes.flatMap((name) => nodesOf(report).get(name) ?? []);
  return (
    <div className="inspector" role="region" aria-label="Node">
      <section>
        <header>
          <h2 className="accent">Group “{printable(group.name)}”</h2>
        </header>
        <div className="row wrap">
          <Tests subject={spelled(groupKey(group.name))} nodes={nodes} />
          <Action line={`why ungroup ${quote(group.name)}`}>Ungroup</Action>
        </div>
        <NameForm
          label="Another name"
          button="Rename"
          lineFor={(name) => `why group ${quote(group.name)} --name ${name}`}
        />
        {children}
      </section>
      <PartList title="Members" parts={nodes} report={report} />
      <Edges names={group.nodes} report={report} />
    </div>
  );
}
