/** What two models say at one place, in a few words. */

import type { Disagreement, TokenChance } from "../api/messages.generated";
import { percent, visible } from "../charts/text";

export const chance = (said: TokenChance | undefined): string =>
  said ? `${visible(said.token)} ${percent(said.prob)}` : "";

/** Each model's first choice. If that is one token, it shows no difference, and the token that was raised does. */
export function contrast({ base, tuned, raised }: Disagreement): string {
  return base.id === tuned.id
    ? `${visible(raised.token)} ${percent(raised.base)} → ${percent(raised.tuned)}`
    : `${chance(base)} → ${chance(tuned)}`;
}
