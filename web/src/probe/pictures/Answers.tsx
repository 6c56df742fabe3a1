/** What the model says of an image, token by token, and what it says without it. A token leads to its regions. */

import type { ReactNode } from "react";

import { type Result, valuesOf } from "../results/result";
import { printable, visible } from "../../charts/text";
import { chance } from "../../charts/words";
import { click } from "../../shell/widgets/controls";

/** `explained` is the token whose regions are on show. */
export function Answers({ result, explained }: { result: Result; explained: number | null }): ReactNode {
  const [seeing, blind] = [valuesOf(result, "logprob"), valuesOf(result, "logprob_without_image")];
  return (
    <dl className="answers">
      <dt>With the image</dt>
      <dd>
        {result.labels.token?.map((token, index) => {
          const [given, without] = [Math.exp(seeing[index] ?? NaN), Math.exp(blind[index] ?? NaN)];
          return (
            <button
              key={index}
              type="button"
              className="token"
              aria-pressed={index === explained}
              title={`explain ${index}\n${chance(given)} with the image, ${chance(without)} without`}
              onClick={() => click(`explain ${index}`)}
            >
              {visible(token)}
              <i className="added" style={{ width: `${100 * Math.max(0, given - without) || 0}%` }} />
            </button>
          );
        })}
      </dd>
      <dt>Without it</dt>
      <dd className="mono">{printable(result.facts.answer_without_image ?? "")}</dd>
    </dl>
  );
}
