import type { ReactNode } from "react";

import type { Part } from "../results/parts";
import { Action } from "../../shell/widgets/controls";

/** The buttons that take a cell or a node to Explore. `words` names it for the command. */
export function Leads({
  part,
  words,
  name,
  small,
}: {
  part: Part | null;
  words: string;
  name: string;
  small?: boolean;
}): ReactNode {
  const className = small ? "small" : undefined;
  return (
    <>
      {part && (
        <Action line={`explore ${words}`} label={`Explore ${name}`} className={className}>
          Explore
        </Action>
      )}
      {part?.ablatable && (
        <Action line={`explore ${words} --ablate`} label={`Ablate ${name}`} className={className}>
          Ablate
        </Action>
      )}
    </>
  );
}
