/** Parts by name, as the library spells them: "neuron 9.120@3", "token@2". */

import type { WhyPart } from "../api/messages.generated";

export function partName({ kind, layer, index, position }: WhyPart): string {
  const address = [layer, index].filter((each) => each !== null && each !== undefined).join(".");
  return `${`${kind} ${address}`.trim()}@${position}`;
}
