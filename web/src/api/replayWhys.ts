/** The whys that a replay holds: finding the one that answers a question, and saying which there are if none does. */

import { visible } from "../charts/text";
import type { AskWhy, ReplayWhy, WhyPart } from "./messages.generated";
import type { OpenedReplay } from "./replayFile";
import { Refusal } from "./source";

const MOST_LISTED = 6;

export function whyNamed({ whys }: OpenedReplay, id: string): ReplayWhy {
  const found = whys.find((why) => why.id === id);
  if (!found) throw new Refusal("This replay doesn't hold that why.", "NotFoundError");
  return found;
}

export function heldWhy({ whys, info }: OpenedReplay, ask: AskWhy): ReplayWhy {
  const own = whys.filter((why) => why.recording === ask.recording || (why.drawn && ask.recording === info.id));
  const position = ask.position ?? info.answer_position;
  const matching = own.filter(({ report: { question } }) => {
    const rival = ask.against ?? null;
    const sameRival = rival === null ? !question.against_ids : names(rival, question.against, question.against_ids);
    const sameTarget = names(ask.target ?? question.target, question.target, question.target_ids);
    return question.position === position && sameTarget && sameRival && samePart(question.part, ask.part ?? null);
  });
  const [found] = matching;
  if (found) return found;
  const listed = own.slice(0, MOST_LISTED).map(({ report: { question } }) => {
    const rival = question.against === null ? "" : ` and not ${visible(question.against)}`;
    return `${visible(question.target)}${rival} ${info.model.traits.generates ? "after" : "at"} token ${question.position}`;
  });
  const held = listed.length
    ? `It explains only ${[...new Set(listed)].join(", ")}`
    : "It explains none of these tokens";
  const more = own.length > MOST_LISTED ? ", and others" : "";
  throw new Refusal(`A replay has no model to ask, and this one doesn't hold that why. ${held}${more}.`, "NotInReplay");
}

const names = (asked: string | number[], text: string | null, ids: number[] | null): boolean =>
  typeof asked === "string" ? asked === text : String(asked) === String(ids);

const samePart = (a: WhyPart | null, b: WhyPart | null): boolean =>
  (["kind", "position", "layer", "index", "site"] as const).every((key) => (a?.[key] ?? null) === (b?.[key] ?? null));

/** A head's score by key, as far as its story in the graph tells. Position 0 is not blamed. */
export function sourceScores(
  why: ReplayWhy,
  layer: number,
  head: number,
  position: number,
  keys: number,
  first: number,
) {
  const part: WhyPart = { kind: "head", layer, index: head, position, site: null };
  const scores = new Float32Array(keys).fill(-Infinity);
  const story = why.report.diagram?.nodes.find((node) => samePart(node.part, part))?.story;
  for (const read of story?.read ?? []) if (read.position >= first) scores[read.position] = read.score;
  return scores;
}
