/** The nodes and edges that a report has so far. Before its graph arrives they are its strongest parts and its culprits. */

import type { PartReading, WhyNode, WhyPart, WhyReport } from "../../../api/messages.generated";
import { printable, shorten } from "../../../charts/text";
import { partName } from "../../../why/names";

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
}

export interface Graph {
  /** Those inside the model: culprits first, and then by the size of their scores. */
  nodes: Node[];
  edges: Edge[];
  /** The name of the node at the top. */
  answer: string;
}

const LISTED = { heads: 6, neurons: 12 };
const MOST_EDGES = 240;
const STRONGEST = 14;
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

/** The story is the strongest edges of all, and each node's strongest in and out. */
function edgesOf({ diagram }: WhyReport): Edge[] {
  const names = new Map(diagram?.nodes.map(({ id, part }) => [id, partName(part)]));
  const sorted = (diagram?.edges ?? []).toSorted((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  const [sources, targets, most] = [new Set<string>(), new Set<string>(), Math.abs(sorted[0]?.effect ?? 0)];
  return sorted
    .map(({ source, target, effect }, rank) => {
      const best = !sources.has(source) || !targets.has(target);
      sources.add(source);
      targets.add(target);
      const strong = rank < STRONGEST || (best && Math.abs(effect) >= WEAKEST_STRONG * most);
      return { source: names.get(source) ?? source, target: names.get(target) ?? target, effect, strong };
    })
    .filter(({ strong }, rank) => strong || rank < MOST_EDGES);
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

/** As the library spells it, without the token: "neuron 9.120". */
export const addressOf = (part: WhyPart): string => partName(part).replace(/@\d+$/, "");

/** What a part seems to mean, in a word or two. Null if it has no reading, or one that is only noise. */
export function meaningOf(reading: PartReading | null): string | null {
  if (reading?.label) return shorten(printable(reading.label).replace(/\s+/g, " "), 22);
  if (!reading || reading.noise) return null;
  const words: string[] = [];
  for (const word of reading.words.map((each) => printable(each).replace(/\s+/g, " ").trim())) {
    const stem = (text: string) => text.toLowerCase().slice(0, 4);
    const fits = !words.length || [...words, word].join(", ").length <= 16;
    if (word && fits && words.length < 2 && !words.some((other) => stem(other) === stem(word))) words.push(word);
  }
  return words.length ? shorten(words.join(", "), 18) : null;
}
