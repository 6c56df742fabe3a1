/** What the model says of an image, token by token, and what it says without it. A token leads to its regions. */

import type { ReactNode } from "react";

import type { ImageReply } from "../../api/messages.generated";
import { type Result, valuesOf } from "../results/result";
import { printable, visible } from "../../charts/text";
import { chance } from "../../charts/words";
import { click } from "../../shell/widgets/controls";

interface Props {
  result: Result;
  reply: ImageReply;
  /** The token whose regions are on show. */
  explained: number | null;
}

export function Answers({ result, reply, explained }: Props): ReactNode {
  const [seeing, blind] = [valuesOf(result, reply.logprob), valuesOf(result, reply.control_logprob)];
  return (
    <dl className="answers">
      <dt>With the image</dt>
      <dd>
        {reply.tokens.map((token, index) => {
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
      <dd className="mono">{printable(reply.control_text)}</dd>
    </dl>
  );
}
