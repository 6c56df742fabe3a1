import type { ReactNode } from "react";

import { imagesOf } from "./state/images";
import { Action } from "./widgets/controls";
import { useFields } from "./widgets/useFields";

/** The images for the next prompts, each of which a click takes off, and the button that chooses more. */
export function Attachment(): ReactNode {
  const state = useFields("status", "attached");
  const images = imagesOf(state);
  if (!images.length)
    return (
      <Action line="attach" className="attachment">
        Attach image
      </Action>
    );
  return (
    <div className="attachments" role="group" aria-label="Attached images">
      {images.map(({ name, preview }, at) => (
        <Action key={at} line={images.length > 1 ? `attach off ${at}` : "attach off"} className="attachment">
          <img alt={name} src={`data:image/jpeg;base64,${preview}`} /> ✕
        </Action>
      ))}
      {state.status?.model?.traits.reads_text && (
        <Action line="attach --add" label="Attach another image">
          +
        </Action>
      )}
    </div>
  );
}
