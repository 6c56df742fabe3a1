/** Explore's timeline. Branches hang under it, from the token at which they part. */

import type { ReactNode } from "react";

import { oneLine, shorten } from "../charts/text";
import { alterationsOf, familyOf, frameEnd } from "./state/select";
import { Action } from "../shell/widgets/controls";
import { Timeline } from "../shell/Timeline";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { FocusWhy, TokenWhy } from "../why/Asking";
import { CompareWith } from "./panel/Runs";

function Branches(): ReactNode {
  const family = useSelect(familyOf);
  const { run: current } = useFields("run");
  if (family.length < 2) return null;
  return (
    <div className="branches" aria-label="Branches">
      {family.map((run) => {
        const { number, parent, at, tokens, edits } = run;
        const first = edits.length ? "" : " original";
        const from = at ?? Math.min(...family.flatMap((each) => each.at ?? []));
        return (
          <div className="row" key={number}>
            <Action line={`show ${number}`} pressed={number === current} className="grow mono clip">
              <span className="faint">
                {parent === null ? `${number}${first}` : `${number} from ${parent} at token ${from}`}
                {run.name && ` “${shorten(run.name, 24)}”`}
                {alterationsOf(run)} …{oneLine(tokens.slice(Math.max(0, from - 3), from))}
              </span>
              {shorten(oneLine(tokens.slice(from)), 140)}
            </Action>
            {number !== current && <CompareWith run={number} className="small" />}
          </div>
        );
      })}
    </div>
  );
}

export function RunTimeline(): ReactNode {
  const { loaded, position, connection, busy } = useFields("loaded", "position", "connection", "busy");
  const aligned = useSelect((state) => state.details.difference?.header.aligned);
  if (!loaded) return null;
  const { info } = loaded;
  const marksAt = (at: number) => [
    at < info.prompt_length ? "prompt" : "generated",
    at > frameEnd(info, position) && "future",
    aligned?.[at] === null && "unmatched",
  ];
  const branch = connection !== "replay" && info.model.traits.generates && (
    <Action line={`branch ${position + 1}`} disabled={busy !== null}>
      Branch here
    </Action>
  );
  const actions = (
    <>
      {!info.model.traits.pooled && <FocusWhy />}
      {branch}
    </>
  );
  return (
    <Timeline subject={info} stop={info.tokens.length} marksAt={marksAt} actions={actions}>
      <TokenWhy />
      <Branches />
    </Timeline>
  );
}
