/** What stands in for a result until there is one: questions that are one click away. */

import type { ReactNode } from "react";

import { imageOf, runningEntry, taskOf } from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

type Starter = [question: string, method: string, options?: string];

const OF_TEXT: Starter[] = [
  ["Which heads carry the answer?", "patch"],
  ["At which token and layer is it held?", "patch", "--site resid_pre --over position"],
  ["Which neurons matter?", "attribution_patch", "--site mlp_post --over neuron"],
  ["Which few edges are enough?", "circuit"],
  ["What does each layer read as?", "lens"],
  ["Which are the induction heads?", "head_scores"],
];
const OF_IMAGES: Starter[] = [
  ["What does it say with the image, and without?", "answers"],
  ["Which regions does the answer depend on?", "regions"],
  ["Which pixels are relevant?", "relevance"],
  ["Which patches speak for the class?", "dtd"],
  ["Where do the helpful heads look?", "grad_cam"],
];

export function Starters(): ReactNode {
  const state = useFields("methods", "status", "attached", "connection", "probe", "outcomeProblems");
  const [task, image] = [taskOf(state), imageOf(state)];
  const starters = image ? OF_IMAGES : task === "text" ? OF_TEXT : [];
  return (
    <div className="starters">
      <h2>What causes this answer?</h2>
      <p className="faint">
        {starters.length
          ? "Ask one of these about the input above, or choose a method at the top."
          : "Attach an image, or drop one on the page."}
      </p>
      {!starters.length && (
        <Action line="attach" className="primary">
          Choose an image…
        </Action>
      )}
      <div>
        {starters.flatMap(([question, id, options = ""]) => {
          const method = state.methods.find((each) => each.id === id && !each.unavailable);
          return method ? (
            <Action
              key={question}
              line={`probe ${id} ${options}`.trim()}
              disabled={state.connection !== "open" || runningEntry(state) !== undefined}
            >
              {question}
              <span className="faint">{method.title}</span>
            </Action>
          ) : (
            []
          );
        })}
      </div>
    </div>
  );
}
