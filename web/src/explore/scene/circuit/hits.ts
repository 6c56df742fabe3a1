/** What the pointer is told about a circuit's nodes, tokens and answer, and what a click on each does. */

import type { Unit, WhyReport } from "../../../api/messages.generated";
import { number, plural, printable, shorten, signed, visible } from "../../../charts/text";
import { nodeLine } from "../../../why/lines";
import { chance, partName, unitOf as addressOf } from "../../../why/names";
import { type Hit, unitOf } from "../picture";
import type { Column } from "./columns";
import { answerPart, graphOf, type Node, tokenPart } from "./graph";

export const shareText = (share: number): string =>
  `${share < 0 ? "−" : ""}${Math.abs(100 * share).toFixed(Math.abs(share) < 0.0095 ? 1 : 0)}%`;

export const total = (values: number[], { from, to }: Column): number =>
  values.slice(from, to).reduce((sum, value) => sum + value, 0);

function unitAt({ part: { kind, layer, index } }: Node): Unit {
  const own = kind === "head" || kind === "neuron" || kind === "expert";
  return own ? unitOf(kind, layer ?? 0, index ?? 0) : unitOf("layer", layer ?? 0);
}

export function nodeHit(report: WhyReport, node: Node, removed: boolean): Hit {
  const { part, score, activation, reading, story } = node;
  const token = (position: number) => `${position} ${visible(report.tokens[position])}`;
  const lines = [
    `token ${token(part.position)}`,
    score !== null && `contribution ${signed(score, 3)} ${report.question.units}`,
    activation !== null && `activation ${number(activation, 3)}`,
    story?.read[0] && `reads token ${token(story.read[0].position)}, weight ${number(story.read[0].weight, 2)}`,
    reading?.caption &&
      `${reading.caption_from === "words" ? "seems to write " : ""}${shorten(printable(reading.caption), 60)}`,
    node.culprit && "a culprit: one of the set that the proof removed",
    removed && "removed in the run on show",
  ];
  return {
    title: addressOf(part),
    lines: lines.filter((line): line is string => Boolean(line)),
    unit: unitAt(node),
    position: part.position,
    block: part.kind === "head" ? "attn" : "mlp",
    node: node.name,
    line: nodeLine(part),
  };
}

export function tokenHit(report: WhyReport, column: Column): Hit {
  const [{ from, to, folded }, part] = [column, tokenPart(column.from)];
  const score = `contribution ${signed(total(report.token_scores, column), 3)} ${report.question.units}`;
  const lines = [score, `share ${shareText(total(report.token_shares, column))}`];
  if (!folded)
    return {
      title: `token ${from}  ${visible(report.tokens[from])}`,
      lines,
      node: partName(part),
      line: nodeLine(part),
      token: from,
    };
  const text = shorten(visible(report.tokens.slice(from, to).join("")), 48);
  return { title: `${plural(to - from, "token")}, folded: ${from} to ${to - 1}`, lines: [text, ...lines] };
}

export function answerHit(report: WhyReport): Hit {
  const { part, target, prob, value, units } = report.question;
  return {
    title: part ? addressOf(part) : visible(target),
    lines: [
      ...(part || report.question.output === "embedding" ? [] : [`probability ${chance(prob)}`]),
      `${units} ${number(value, 3)}`,
    ],
    node: graphOf(report).answer,
    line: nodeLine(report.diagram?.nodes.at(-1)?.part ?? answerPart(report)),
  };
}
