/** A token classifier's whole answer: the likeliest class of each token around the one in focus. */

import type { ReactNode } from "react";

import { percent, visible } from "../../charts/text";
import { Action } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

/** The usual name for "no entity". */
const OUTSIDE = "O";

export function TokenClasses(): ReactNode {
  const { loaded, details, position } = useFields("loaded", "details", "position");
  const fetched = details.predictions?.header;
  if (loaded?.info.model.traits.output !== "token_class" || fetched?.recording !== loaded.info.id) return null;
  const [{ tokens }, classes] = [loaded.info, Object.entries(fetched.predictions ?? {})];
  return (
    <section aria-label="Classes by token">
      <h2>
        Classes{" "}
        {classes.length < tokens.length && (
          <span className="faint">
            of tokens {classes[0]?.[0]} to {classes.at(-1)?.[0]}
          </span>
        )}
      </h2>
      <div className="row wrap token-classes">
        {classes.map(([at, [best]]) => (
          <Action key={at} line={`token ${at}`} hint={best && percent(best.prob)} pressed={Number(at) === position}>
            <bdi className="mono">{visible(tokens[Number(at)])}</bdi>
            <small className={best?.token === OUTSIDE ? "faint" : undefined}>{visible(best?.token)}</small>
          </Action>
        ))}
      </div>
    </section>
  );
}
