/** A why's diagram as the 2D graph has it: nodes by name, with each collapsed group as one. */

import type { NodeGroup, WhyPart, WhyReport } from "../../api/messages.generated";
import { printable } from "../../charts/text";
import { csvCell } from "../../explore/charts";
import { gistOf, groupKey, partName, unitOf, wordOf } from "../names";
import { type Known, nodesOf } from "../state/nodes";

export interface GraphNode {
  key: string;
  kind: WhyPart["kind"] | "group";
  /** A layer has two: its heads, and its MLP above them. */
  level: number;
  position: number;
  address: string;
  gist: string;
  /** The name of the group that it is in, while that is expanded. */
  group: string | null;
  score: number;
  culprit: boolean;
  parts: string[];
}

export interface GraphEdge {
  source: string;
  target: string;
  effect: number;
  /** Null for a sum of edges into different nodes, whose units differ. */
  weight: number | null;
}

export interface Graph {
  nodes: GraphNode[];
  edges: GraphEdge[];
}

export const TOKEN_LEVEL = -1;

const levelOf = ({ kind, layer }: WhyPart): number =>
  kind === "answer" ? Infinity : layer === null ? TOKEN_LEVEL : 2 * layer + Number(kind !== "head");

/** The first word of a caption such as "French, France" or "on “city”, “town”". */
const briefly = (caption: string): string => caption.split(", ")[0]?.replace(/^(on|reads) (?=“)/, "") ?? "";

function single(node: Known, { question, tokens }: WhyReport, group: string | null): GraphNode {
  const { part, score, culprit } = node;
  const { kind, position } = part;
  const words = {
    token: wordOf(tokens[position] ?? ""),
    answer: question.part ? unitOf(question.part) : wordOf(question.target),
  };
  const plain = kind === "token" || kind === "answer";
  const address = plain
    ? ""
    : kind === "neuron"
      ? `${part.layer}.${part.index}`
      : unitOf(part).replace(/^(f|h)(?:eature|ead) /, "$1");
  const [key, gist] = [partName(part), plain ? words[kind] : briefly(gistOf(node))];
  return { key, kind, level: levelOf(part), position, address, gist, group, score: score ?? 0, culprit, parts: [key] };
}

/** A group stands where its last member does. */
function merged(name: string, members: GraphNode[]): GraphNode {
  const last = members.reduce((a, b) =>
    b.level > a.level || (b.level === a.level && b.position > a.position) ? b : a,
  );
  return {
    key: groupKey(name),
    kind: "group",
    level: Math.max(last.level, TOKEN_LEVEL + 0.5),
    position: last.position,
    address: `${members.length}×`,
    gist: printable(name),
    group: null,
    score: members.reduce((sum, { score }) => sum + score, 0),
    culprit: members.some(({ culprit }) => culprit),
    parts: members.map(({ key }) => key),
  };
}

export function graphOf(report: WhyReport, groups: NodeGroup[], collapsed: boolean): Graph {
  const { nodes: drawn = [], edges: direct = [] } = report.diagram ?? {};
  const groupOf = new Map(groups.flatMap(({ name, nodes }) => nodes.map((node) => [node, name] as const)));
  const own = drawn.map((node) => single(node, report, groupOf.get(partName(node.part)) ?? null));
  const gathered = (collapsed ? groups : []).flatMap(({ name }) => {
    const members = own.filter(({ group }) => group === name);
    return members.length ? [merged(name, members)] : [];
  });
  const shown = [...own.filter(({ group }) => !collapsed || group === null), ...gathered];
  // Each column stands on its token, even if that has no edge.
  const bases = [...new Set(shown.map(({ position }) => `token@${position}`))].flatMap((name) => {
    const token = shown.some(({ key }) => key === name) ? undefined : nodesOf(report).get(name);
    return token ? [single(token, report, null)] : [];
  });
  const holders = new Map(shown.flatMap(({ key, parts }) => parts.map((part) => [part, key] as const)));
  const keys = new Map(drawn.map(({ id, part }) => [id, holders.get(partName(part)) ?? id]));
  const edges = new Map<string, GraphEdge>();
  for (const { effect, weight, ...ends } of direct) {
    const [source = "", target = ""] = [keys.get(ends.source), keys.get(ends.target)];
    const before = edges.get(`${source}\n${target}`);
    const summed = gathered.some(({ key }) => key === target) ? null : weight + (before?.weight ?? 0);
    if (source !== target)
      edges.set(`${source}\n${target}`, { source, target, effect: effect + (before?.effect ?? 0), weight: summed });
  }
  return { nodes: [...bases, ...shown], edges: [...edges.values()] };
}

/** One row for each edge, with what is known of its source. */
export function edgesCsv(report: WhyReport, groups: NodeGroup[]): string {
  const groupOf = (name: string) => groups.find(({ nodes }) => nodes.includes(name))?.name ?? "";
  const rows = graphOf(report, [], false).edges.map(({ source, target, weight, effect }) => {
    const node = nodesOf(report).get(source);
    const about = [report.tokens[node?.part.position ?? 0] ?? "", node?.score ?? null, node ? gistOf(node) : ""];
    return [source, target, weight, effect, ...about, groupOf(source), groupOf(target)];
  });
  const head = "source target weight effect source_token source_score source_reading source_group target_group";
  return `\ufeff${[head.split(" "), ...rows].map((row) => row.map(csvCell).join(",")).join("\r\n")}\r\n`;
}

/** As `Map.groupBy`, which Node 20 lacks. */
export function groupBy<T, K>(items: T[], keyOf: (item: T, at: number) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  items.forEach((item, at) => groups.set(keyOf(item, at), [...(groups.get(keyOf(item, at)) ?? []), item]));
  return groups;
}
