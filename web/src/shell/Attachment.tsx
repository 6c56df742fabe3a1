import type { ReactNode } from "react";

import type { Work } from "./state/store";
import { Action } from "./widgets/controls";

/** The button that chooses an image for the next prompts, or takes it off. */
export function Attachment({ image }: { image: Work["attached"] }): ReactNode {
  return (
    <Action line={image ? "attach off" : "attach"} className="attachment">
      {image ? (
        <>
          <img alt={image.name} src={`data:image/jpeg;base64,${image.preview}`} /> ✕
        </>
      ) : (
        "Attach image"
      )}
    </Action>
  );
}
