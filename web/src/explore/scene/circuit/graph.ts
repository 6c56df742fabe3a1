/** The nodes and edges that a report has so far. Before its graph arrives they are its strongest parts and its culprits. */

import type { PartReading, WhyEdge, WhyNode, WhyPart, WhyReport } from "../../../api/messages.generated";
import { shorten } from "../../../charts/text";
import { gistOf, partName } from "../../../why/names";

export interface Node extends Omit<WhyNode, "id" | "score"> {
  name: string;
  /** Null for a culprit whose score the report doesn't list. */
  score: number | null;
}

export interface Edge {
  source: string;
  target: string;
  effect: number;
  /** Whether it tells the story. The rest are drawn faintly. */
  strong: boolean;
  /** Whether it is on a main way from the prompt to the answer. Then it shows clearly, however small it is. */
  trunk: boolean;
  /** From a token to the answer, past every node. */
  bypass: boolean;
}

export interface Graph {
  /** Those inside the model: culprits first, and then by the size of their scores. */
  nodes: Node[];
  edges: Edge[];
  /** The name of the node at the top. */
  answer: string;
}

const LISTED = { heads: 6, neurons: 12 };
const MOST_EDGES = 90;
const STRONGEST = 10;
const LAST_STRONG = 110;
const TRUNKS = 4;
const LONGEST_NAME = 16;
/** Of the largest effect. A node's best edge that is weaker than this is still no part of the story. */
const WEAKEST_STRONG = 0.02;

export const tokenPart = (position: number): WhyPart => ({
  kind: "token",
  position,
  layer: null,
  index: null,
  site: null,
});

export const answerPart = ({ question }: WhyReport): WhyPart => ({ ...tokenPart(question.position), kind: "answer" });

function nodesOf(report: WhyReport, answer: string): Node[] {
  const bare = { activation: null, culprit: false, unexplained: null, reading: null, story: null };
  const scores = new Map([...report.heads, ...report.neurons].map(({ part, score }) => [partName(part), score]));
  const listed = [...report.heads.slice(0, LISTED.heads), ...report.neurons.slice(0, LISTED.neurons)];
  const nodes = new Map<string, Node>();
  for (const node of report.diagram?.nodes ?? listed)
    nodes.set(partName(node.part), { ...bare, ...node, name: partName(node.part) });
  for (const part of report.proof?.culprits ?? []) {
    const name = partName(part);
    nodes.set(name, { ...bare, name, part, score: scores.get(name) ?? null, ...nodes.get(name), culprit: true });
  }
  return [...nodes.values()]
    .filter(({ name, part }) => name !== answer && part.layer !== null)
    .sort((a, b) => Number(b.culprit) - Number(a.culprit) || Math.abs(b.score ?? 0) - Math.abs(a.score ?? 0));
}

/** The way from each of the strongest parts back to the prompt, and from each of the strongest tokens to the answer. */
function trunkOf(edges: WhyEdge[], { diagram, token_shares: shares }: WhyReport): Set<WhyEdge> {
  const [trunk, nodes] = [new Set<WhyEdge>(), diagram?.nodes ?? []];
  const answer = nodes.at(-1)?.id;
  const follow = (from: string, near: "source" | "target", far: "source" | "target") => {
    const own = edges.filter((edge) => edge[near] === from && (near === "source" || edge.effect > 0));
    // A token's own edge to the answer says least about the way there.
    const best = (from.startsWith("token") && own.find((edge) => edge[far] !== answer)) || own[0];
    if (!best || trunk.has(best)) return;
    trunk.add(best);
    follow(best[far], near, far);
  };
  const parts = nodes.filter(({ id, part, score }) => part.layer !== null && id !== answer && score > 0);
  for (const { id } of parts.sort((a, b) => b.score - a.score).slice(0, TRUNKS)) follow(id, "target", "source");
  const most = shares.reduce((so, share) => Math.max(so, Math.abs(share)), 0);
  for (const { id, part } of nodes)
    if (part.kind === "token" && Math.abs(shares[part.position] ?? 0) >= most / 3) follow(id, "source", "target");
  return trunk;
}

/** The story is the trunk, the strongest edges of all, and each node's strongest in and out. */
function edgesOf(report: WhyReport): Edge[] {
  const names = new Map(report.diagram?.nodes.map(({ id, part }) => [id, partName(part)]));
  const sorted = (report.diagram?.edges ?? []).toSorted((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  const [sources, targets, most] = [new Set<string>(), new Set<string>(), Math.abs(sorted[0]?.effect ?? 0)];
  const trunk = trunkOf(sorted, report);
  return sorted
    .map((edge, rank) => {
      const { source, target, effect } = edge;
      const best = !sources.has(source) || !targets.has(target);
      sources.add(source);
      targets.add(target);
      const notable = best && rank < LAST_STRONG && Math.abs(effect) >= WEAKEST_STRONG * most;
      const strong = trunk.has(edge) || rank < STRONGEST || notable;
      const bypass = source.startsWith("token") && target === report.diagram?.nodes.at(-1)?.id;
      const ends = { source: names.get(source) ?? source, target: names.get(target) ?? target };
      return { ...ends, effect, strong, bypass, trunk: trunk.has(edge), kept: strong || best || rank < MOST_EDGES };
    })
    .filter(({ kept }) => kept);
}

const graphs = new WeakMap<WhyReport, Graph>();

export function graphOf(report: WhyReport): Graph {
  const answer = partName(report.diagram?.nodes.at(-1)?.part ?? report.question.part ?? answerPart(report));
  const graph = graphs.get(report) ?? { nodes: nodesOf(report, answer), edges: edgesOf(report), answer };
  graphs.set(report, graph);
  return graph;
}

/** All of a node's own edges, and the strong ones that lead on from those to the tokens and to the answer. */
export function pathsThrough<E extends Edge>(edges: E[], name: string): Set<E> {
  const found = new Set<E>();
  const follow = (from: string, near: "source" | "target", far: "source" | "target") => {
    for (const edge of edges) {
      if (edge[near] !== from || found.has(edge) || !(edge.strong || from === name)) continue;
      found.add(edge);
      if (edge.strong) follow(edge[far], near, far);
    }
  };
  follow(name, "source", "target");
  follow(name, "target", "source");
  return found;
}

/** What a part seems to mean, in a word or two. Null if its caption says no more than its place in the picture does. */
export function meaningOf(reading: PartReading | null): string | null {
  const gist = gistOf({ reading });
  if (!gist) return null;
  const [first = "", ...rest] = gist.replace(/\s+/g, " ").split(/(?=, )/);
  // That it fires on "of" or on a comma names nothing.
  if (reading?.caption_from === "examples")
    return /[A-Za-z]{4}|\d|[^\p{ASCII}“”]/u.test(first) ? shorten(first, LONGEST_NAME + 2) : null;
  const fitting = rest.filter((_, index) => (first + rest.slice(0, index + 1).join("")).length <= LONGEST_NAME);
  return shorten(first + fitting.join(""), LONGEST_NAME + 6);
}
