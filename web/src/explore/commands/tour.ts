/** Examples, and a tour that is made of real commands. */

import { quote } from "../../charts/text";
import { wholeIn } from "../../shell/commands/arguments";
import { type Command, dispatch } from "../../shell/commands/registry";
import { storage } from "../../shell/state/saved";
import { getState, setState, type State } from "../../shell/state/store";

export const tourSeen = storage("localStorage", "tourSeen");

const IOI = "When Mary and John went to the store, John gave a drink to";

export const EXAMPLES = [
  { title: "A fact", line: 'run "The Eiffel Tower is located in the city of"' },
  { title: "Who gets the drink?", line: `run ${quote(IOI)}` },
  { title: "A repeated list", line: 'generate "cobalt, fern, anvil, moth, cobalt, fern," --max_tokens 12' },
];

export interface TourStep {
  text: string;
  lines: string[];
}

/** On GPT-2 the tour visits heads whose roles are known; on another model, heads at the same depths. */
export function tourSteps({ loaded }: Pick<State, "loaded">): TourStep[] {
  const model = loaded?.info.model;
  const known = /(^|\/)gpt2$/.test(model?.id ?? "");
  const layers = (model?.layers ?? []).flatMap((layer, index) => (layer.no_attention ? [] : [index]));
  const at = (depth: number) => layers[Math.floor(layers.length * depth)] ?? 0;
  const [early, late] = known ? ["4.11", "9.9"] : [`${at(0.35)}.0`, `${at(0.75)}.0`];
  return [
    {
      text: "Each column is a token and each storey a layer. Colour is how much it adds to the stream. Watch the model write.",
      lines: ["zoom macro", 'generate "The Eiffel Tower is in" --max_tokens 20 --no_edits'],
    },
    { text: "Every token was recorded. Play it back, or drag the timeline.", lines: ["play"] },
    {
      text: `Open a layer to see its heads.${known ? " Head 4.11 always looks at the previous token." : ""}`,
      lines: [`run ${quote(IOI)} --no_edits`, `goto layer ${parseInt(early)}`, `inspect head ${early}`],
    },
    {
      text: `Go down to one head, and see which tokens it reads from.${known ? " Head 9.9 fetches the name." : ""}`,
      lines: [`goto head ${late}`],
    },
    {
      text: "A picture is only a hint. Switch the head off, and see what the prediction does. Undo, in the panel, brings it back.",
      lines: [`ablate head ${late}`],
    },
  ];
}

export const tourCommand: Command = {
  group: "Page",
  unlogged: true,
  workspace: (first) => (first === "off" ? null : "explore"),
  name: "tour",
  usage: "tour [1-5|off]",
  summary: "Take a step of the tour, which is made of real commands.",
  async run(args) {
    const steps = tourSteps(getState());
    const word = args.left ? args.next("a step") : "1";
    args.end();
    const number = word === "off" ? null : wholeIn(word, "The step", 1, steps.length);
    tourSeen.write(true);
    setState({ tourStep: number });
    for (const line of steps[(number ?? 0) - 1]?.lines ?? []) if (!(await dispatch(line, "tour")).ok) break;
    return "";
  },
};
