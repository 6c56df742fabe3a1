/** The parts that a report tells of, whether or not its graph has arrived. */

import type { WhyNode, WhyPart, WhyReport } from "../../api/messages.generated";
import { partName, partNamed } from "../names";

/** One that is only named, as a culprit or in a head's story, has no score. */
export type Known = Omit<WhyNode, "score"> & { score: number | null };

const known = new WeakMap<WhyReport, Map<string, Known>>();

function listed(report: WhyReport): Map<string, Known> {
  const culprits = report.proof?.culprits ?? [];
  const blamed = new Set(culprits.map(partName));
  const bare = (part: WhyPart, score: number | null): Known => {
    const id = partName(part);
    return {
      id,
      part,
      score,
      culprit: blamed.has(id),
      activation: null,
      unexplained: null,
      reading: null,
      story: null,
    };
  };
  const stories = report.diagram?.nodes.flatMap(({ story }) => story ?? []) ?? [];
  const all = [
    ...stories.flatMap((story) => [...story.query_causes, ...story.key_causes]).map(({ part }) => bare(part, null)),
    ...culprits.map((part) => bare(part, null)),
    ...report.token_scores.map((score, at) => bare(partNamed(`token@${at}`) as WhyPart, score)),
    ...[...report.heads, ...report.neurons].map(({ part, score }) => bare(part, score)),
    ...(report.diagram?.nodes ?? []),
  ];
  return new Map(all.map((node) => [partName(node.part), node]));
}

/** By name. */
export function nodesOf(report: WhyReport): Map<string, Known> {
  if (!known.has(report)) known.set(report, listed(report));
  return known.get(report) as Map<string, Known>;
}

export const culpritsOf = (report: WhyReport): Known[] =>
  report.proof?.culprits.flatMap((part) => nodesOf(report).get(partName(part)) ?? []) ?? [];

/** The model's parts: culprits first, and then by the size of their scores. */
export function rankedNodes(report: WhyReport): Known[] {
  const others = [...nodesOf(report).values()].filter(
    ({ part, culprit, score }) => part.layer !== null && score !== null && !culprit,
  );
  return [...culpritsOf(report), ...others.sort((a, b) => Math.abs(b.score ?? 0) - Math.abs(a.score ?? 0))];
}
