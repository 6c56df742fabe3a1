/** What stands in for a result until there is one: questions that are one click away. */

import type { ReactNode } from "react";

import { spelledOptions } from "./state/request";
import { imageOf, runningEntry, startersOf, taskOf } from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function Starters(): ReactNode {
  const state = useFields("methods", "status", "attached", "connection", "probe", "outcomeProblems");
  const [task, image] = [taskOf(state), imageOf(state)];
  const starters = image || task === "text" ? startersOf(state.methods, image ? "image" : "text") : [];
  return (
    <div className="starters">
      <h2>What causes this answer?</h2>
      <p className="faint">
        {image || task === "text"
          ? "Ask one of these about the input above, or choose a method at the top."
          : "Attach an image, or drop one on the page."}
      </p>
      {!image && task !== "text" && (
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
