/** The commands that Why's controls dispatch. */

import type { WhyPart } from "../api/messages.generated";
import { partName } from "./names";

export const nodeLine = (part: WhyPart): string => `why node ${partName(part)}`;

/** Why the token at this position, which was predicted one earlier. */
export const whyTokenLine = (position: number): string => `why ${position}`;

/** Why the model's own choice after this position. */
export const whyNextLine = (position: number): string => `why --at ${position}`;

export const whyPredictionLine = (position: number, tokenId: number): string => `why #${tokenId} --at ${position}`;
