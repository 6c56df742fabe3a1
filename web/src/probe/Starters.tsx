/** What stands in for a result until there is one: questions that are one click away. */

import type { ReactNode } from "react";

import { spelledOptions } from "./state/request";
import { readsImages, runningEntry, startersOf } from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import { imagesOf } from "../shell/state/images";

export function Starters(): ReactNode {
  const state = useFields("methods", "status", "attached", "connection", "probe", "outcomeProblems");
  const [textOnly, image] = [!readsImages(state), imagesOf(state).length > 0];
  const starters = image || textOnly ? startersOf(state.methods, image ? "image" : "text") : [];
  return (
    <div className="starters">
      <h2>What causes this answer?</h2>
      <p className="faint">
        {image || textOnly
          ? "Ask one of these about the input above, or choose a method at the top."
          : "Attach an image, or drop one on the page."}
      </p>
      {!image && !textOnly && (
        <Action line="attach" className="primary">
          Choose an image…
        </Action>
      )}
      <div>
        {starters.map(({ question, method, options }) => (
          <Action
            key={question}
            line={`probe ${method.id} ${spelledOptions(method, options)}`.trim()}
            disabled={state.connection !== "open" || runningEntry(state) !== undefined}
          >
            {question}
            <span className="faint">{method.title}</span>
          </Action>
        ))}
      </div>
    </div>
  );
}
