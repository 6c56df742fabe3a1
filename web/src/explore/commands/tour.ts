/** Examples, and a tour that is made of real commands. */

import type { Status } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { quote } from "../../charts/text";
import { wholeIn } from "../../shell/commands/arguments";
import { type Command, dispatch } from "../../shell/commands/registry";
import { storage } from "../../shell/state/saved";
import { type Actor, getState, setState, type State } from "../../shell/state/store";
import { isEditable, partName } from "../../why/names";
import { rankedNodes } from "../../why/state/nodes";
import { askedInView, laidSince, runOf, shownWhy } from "../../why/state/select";

export const tourSeen = storage("localStorage", "tourSeen");

const IOI = "When Mary and John went to the store, John gave a drink to";
const BRIDGE = "The Golden Gate Bridge is in San";
const LIST = "Anna lives in Paris. Tom lives in Rome. Kate lives in Berlin. Tom lives in";

const example = (title: string, prompt: string, question = "why") => ({
  title,
  lines: [`run ${quote(prompt)}`, question],
});

/** Those that suit the current model. */
export function examplesFor({ model, mask }: Status): { title: string; lines: string[] }[] {
  if (!model?.traits.reads_text || (model.traits.output === "token" && !mask)) return [];
  if (model.layers[0]?.role)
    return [
      example("A translation", "translate English to German: The house is wonderful."),
      example("A summary", "summarize: The river rose all night, and by dawn the old bridge was gone."),
    ];
  return {
    next_token: [
      example("A fact", "The Eiffel Tower is located in the city of", "why Paris"),
      example("Who gets the drink?", IOI, "why Mary --against John"),
      example("A copied word", LIST, "why Rome"),
    ],
    token: [
      example("A fact", `The capital of Japan is ${mask}.`),
      example("A clue that comes later", `The ${mask} barked at the postman.`, "why dog"),
      example("Agreement", `The keys to the cabinet ${mask} on the table.`, "why are --against is"),
    ],
    class: [
      example("Praise", "A warm and clever film that I would gladly see again."),
      example("A negation", "The plot is not good at all."),
    ],
    token_class: [
      example("A person", "Washington was the first president of the country."),
      example("A place", "Washington is a rainy state in the north."),
    ],
    embedding: [
      example("A paraphrase", "How do I reset my password?", 'why "I cannot log in to my account."'),
      example("The same word", "We sat on the bank of the river.", 'why "The bank raised its rates."'),
    ],
  }[model.traits.output];
}

/** Each command waits for the one before it, and one that is refused ends them. */
export async function inTurn(lines: string[], actor: Actor): Promise<void> {
  for (const line of lines) if (!(await dispatch(line, actor)).ok) break;
}

export interface TourStep {
  text: string;
  /** They depend on what the why on show has found. */
  lines(state: State): string[];
}

const reportOf = (state: State) => shownWhy(state)?.report;

/** The culprit with the highest score, or failing that the part. */
function leadOf(state: State): string {
  const report = reportOf(state);
  const [lead] = (report ? rankedNodes(report) : [])
    .filter(({ part }) => isEditable(part))
    .sort((a, b) => Number(b.culprit) - Number(a.culprit) || (b.score ?? 0) - (a.score ?? 0));
  return lead ? partName(lead.part) : "off";
}

function puttingBack(state: State): string[] {
  const asked = askedInView(state);
  return asked && laidSince(runOf(state), asked).length ? ["why restore"] : [];
}

export const TOUR: TourStep[] = [
  {
    text: "Why did it say that? The words that pushed it there are lit, and the circuit runs from them up to the answer.",
    lines: () => ["why view model"],
  },
  {
    text: "Click any part of the circuit to see what it writes, and which parts it reads from.",
    lines: (state) => [`why node ${leadOf(state)}`],
  },
  {
    text: "A picture is only a hint. Now the parts are removed from the real model, and the panel shows what it says.",
    lines: (state) => [
      "why node off",
      ...puttingBack(state),
      reportOf(state)?.proof?.found ? "why remove" : `why remove ${leadOf(state)}`,
    ],
  },
  {
    text: "They are back. This is the same circuit as a graph, for exact work: point at an edge for its weight.",
    lines: (state) => [...puttingBack(state), "why view graph"],
  },
  {
    text: "Point at any token in the timeline and press “Why?”, or type a prompt of your own above.",
    lines: () => ["why view model", `generate ${quote(BRIDGE)} --max_tokens 12 --no_edits`, "rewind", "why"],
  },
];

export const tourCommand: Command = {
  group: "Page",
  unlogged: true,
  workspace: (first) => (first === "off" ? null : "explore"),
  name: "tour",
  usage: "tour [1-5|off]",
  summary: "Take a step of the tour, which is made of real commands.",
  async run(args) {
    const word = args.left ? args.next("a step") : "1";
    args.end();
    const number = word === "off" ? null : wholeIn(word, "The step", 1, TOUR.length);
    const model = getState().status?.model;
    if (number !== null && model && !model.traits.generates)
      throw new Refusal(`The tour is of a language model, and this is ${model.traits.noun}. Load gpt2 to take it.`);
    tourSeen.write(true);
    setState({ tourStep: number });
    const step = TOUR[(number ?? 0) - 1];
    // A step needs the whole answer, and `why on` waits for it.
    const ready = step && (await dispatch("why on", "tour", true));
    if (ready && !ready.ok) throw new Refusal(ready.text);
    if (step && getState().tourStep === number) await inTurn(step.lines(getState()), "tour");
    return "";
  },
};
