/** What the scene shows of the why on show. */

import type { WhyReport } from "../../api/messages.generated";
import type { State } from "../../shell/state/store";
import { type ShownWhy, shownWhy, WHY_FIELDS } from "../../why/state/select";
import type { Quantity } from "./types";

export const COLOURING_FIELDS = [...WHY_FIELDS, "view", "display", "compare"] as const;
export type ColouringInputs = Pick<State, (typeof COLOURING_FIELDS)[number]>;

/** The why whose scores colour the pictures. A comparison has colours of its own. */
export const colouredBy = (state: ColouringInputs): ShownWhy | null =>
  state.display.colour === "size" || state.compare !== null ? null : shownWhy(state);

/** The why whose circuit is level 1. It is still that while a layer is open. */
export const circuitOnShow = (state: ColouringInputs): ShownWhy | null =>
  state.display.colour === "circuit" && state.view.cut === null ? colouredBy(state) : null;

/** Only the story of a head in the graph splits its score by the tokens that it read. */
export const hasStory = ({ diagram }: WhyReport, layer: number, head: number, position: number): boolean =>
  diagram?.nodes.some(
    ({ part, story }) => story && part.layer === layer && part.index === head && part.position === position,
  ) ?? false;

/** What the legend's threshold applies to. */
export function quantityOf(state: ColouringInputs & Pick<State, "details">): Quantity {
  const [{ level, block, cut }, scored] = [state.view, colouredBy(state) !== null];
  if (level === 1) return cut !== null ? "stream" : scored ? "contribution" : "heat";
  if (block === "mlp") return scored ? "contribution" : "mlp";
  return level === 3 && state.details.sources?.query?.why ? "contribution" : "attention";
}
