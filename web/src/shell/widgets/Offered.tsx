import type { ReactNode } from "react";

import { Action } from "./controls";
import { useFields } from "./useFields";

/** The button that mends the refusal with this message, if one came with it. */
export function Offered({ message }: { message: string }): ReactNode {
  const { offer } = useFields("offer");
  return offer?.message === message && <Action line={offer.line}>{offer.label}</Action>;
}
