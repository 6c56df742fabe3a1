/** Under a form that changes the reply on show: that it holds a change already, and the way back to the original. */

import type { ReactNode } from "react";

import { shownPlace, stackingNote } from "../state/select";
import { Action } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

export function Stacking(): ReactNode {
  const place = shownPlace(useFields("chat"));
  const note = place && stackingNote(place);
  if (!note) return null;
  return (
    <p className="row faint small-print">
      <span className="grow">{note}</span>
      <Action line={`reply ${parseInt(place.address)}.1`} className="small">
        Start from the original
      </Action>
    </p>
  );
}
