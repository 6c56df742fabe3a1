/** The circuit's two ends as plain data: the prompt's words and image at the bottom, and the answer at the top. */

import type { ImageInfo, WhyReport } from "../../../api/messages.generated";
import type { Rgb } from "../../../charts/palettes";
import { colourOf, type Scale } from "../../../charts/scale";
import { robustRange } from "../../../charts/statistics";
import { number, printable, shorten, visible } from "../../../charts/text";
import { joined } from "../../../features/units";
import { chance, counted, figureOf, partName, unitOf, wordOf } from "../../../why/names";
import type { Box } from "./callouts";
import type { Column } from "./columns";
import { FONTS, type Measure } from "./paint/fonts";
import { tokenPart } from "./graph";
import { shareText, total } from "./hits";

export interface Word extends Column {
  name: string;
  text: string;
  /** Its share, if that is worth printing. */
  figure: string;
  /** Null if it has no share to speak of. */
  colour: Rgb | null;
}

export interface Region {
  name: string;
  position: number;
  /** As shares of the image's width and height. */
  box: Box;
  colour: Rgb;
  /** From 0 to 1. */
  strength: number;
}

export interface Headline {
  caption: string;
  text: string;
  figure: string;
  note: string;
  /** Of the text and the figure, and of the box around them. */
  inner: number;
  width: number;
}

const LEAST_SHARE = 0.025;
const LONGEST_LEAD = 16;
export const HEADLINE_PADDING = 14;
export const FIGURE_GAP = 10;

const largestOf = (values: number[]) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
const relative = (scale: Scale): Scale => ({ ...scale, low: -1, high: 1, contrast: 1.4 * scale.contrast });

export const wordText = (token: string | undefined): string => shorten(visible(token).replace(/^▦(?=\d)/, ""), 14);

/** `pictured` are the positions that the image shows. Their columns stay dark, so that nothing is counted twice. */
export function wordsOf(report: WhyReport, columns: Column[], scale: Scale, pictured: Set<number>): Word[] {
  const most = largestOf(report.token_shares);
  return columns.map((column) => {
    const share = pictured.has(column.from) ? 0 : total(report.token_shares, column);
    const notable = Math.abs(share) >= Math.min(LEAST_SHARE, most / 3);
    return {
      ...column,
      name: partName(tokenPart(column.from)),
      text: column.folded ? `⋯${column.to - column.from}` : wordText(report.tokens[column.from]),
      figure: notable ? shareText(share) : "",
      colour: notable && !column.folded ? colourOf(relative(scale), share / most) : null,
    };
  });
}

export function regionsOf({ token_shares }: WhyReport, image: ImageInfo, scale: Scale): Region[] {
  // A few patches that the model uses as a sink would leave the rest dark.
  const sizes = image.positions.map((position) => Math.abs(token_shares[position] ?? 0));
  const most = robustRange(sizes, 0.03)?.[1] || largestOf(sizes);
  const area = ({ box }: Region) => (box[2] - box[0]) * (box[3] - box[1]);
  return image.positions
    .map((position, index): Region => {
      const [left = 0, top = 0, right = 0, bottom = 0] = image.boxes[index] ?? [];
      const share = (token_shares[position] ?? 0) / most;
      return {
        name: partName(tokenPart(position)),
        position,
        box: [left / image.width, top / image.height, right / image.width, bottom / image.height],
        colour: colourOf(relative(scale), Math.sign(share) * 0.55),
        strength: Math.min(1, Math.abs(share)),
      };
    })
    .sort((a, b) => Math.round(1e4 * (area(b) - area(a)))); // a tiled image comes twice, and its tiles go on top
}

const spoken = (token: string, beside: string | null = null) => shorten(wordOf(token, beside), 22);

function measured(headline: Omit<Headline, "inner" | "width">, font: string, measure: Measure): Headline {
  const main = measure(headline.text, font) + FIGURE_GAP + measure(headline.figure, FONTS.figure);
  return { ...headline, inner: main, width: main + 2 * HEADLINE_PADDING };
}

export function answerOf({ question }: WhyReport, measure: Measure): Headline {
  const { part, target, prob, against, against_prob, value } = question;
  const note = against === null ? "" : `against ${spoken(against, target)} ${chance(against_prob ?? 0)}`;
  const said =
    question.output === "embedding"
      ? ["cosine", Number(value.toFixed(2)).toFixed(2)]
      : [spoken(target, against), chance(prob)];
  const [text = "", figure = ""] = part ? [unitOf(part), number(value, 3)] : said;
  return measured({ caption: "", text, figure, note: part ? "" : note }, FONTS.answer, measure);
}

/** As much of the text's last line as fits in `room`, so that the answer reads on from it. */
export function leadOf({ question, tokens }: WhyReport, room: number, measure: Measure): string {
  if (question.part || question.output !== "next_token") return "";
  const line = tokens.slice(0, question.position + 1).slice(-LONGEST_LEAD);
  let lead = "";
  for (let from = line.length - 1; from >= 0 && !/[\n\r]/.test(line[from] ?? ""); from--) {
    const whole = from === 0 && line.length > question.position;
    const longer = (whole ? "" : "… ") + printable(line.slice(from).map(joined).join("")).trim();
    if (measure(longer, FONTS.lead) > room) break;
    lead = longer;
  }
  return lead;
}

/** What the real model did without the culprits. Null until that has been tried. */
export function outcomeOf({ question, proof }: WhyReport, measure: Measure): Headline | null {
  if (!proof?.tried) return null;
  const [first, left] = [proof.instead[0], figureOf(question, proof.prob_without)];
  const without = `without the ${counted(proof.culprits).replace(" ", " ringed ").replace(/^1 /, "")}`;
  const caption = proof.found ? without : `no small set: without the best ${proof.tried}`;
  const changed = proof.found && first && !question.target_ids.includes(first.id);
  const shown = question.part
    ? { text: left, figure: "is left", note: "" }
    : changed
      ? {
          text: spoken(first.token, question.target),
          figure: chance(first.prob),
          note: `${spoken(question.target)} falls to ${left}`,
        }
      : { text: question.output === "embedding" ? "cosine" : spoken(question.target), figure: left, note: "" };
  const headline = measured({ caption, ...shown }, FONTS.outcome, measure);
  const small = Math.max(measure(caption, FONTS.name), measure(shown.note, FONTS.caption));
  return { ...headline, width: Math.max(headline.width, small) };
}
