/** The token strip is the timeline. Branches hang under it, from the token at which they part. */

import { memo, type ReactNode, useEffect, useRef } from "react";

import { dispatch } from "../commands";
import { firstPosition } from "../commands/timeline";
import { range } from "../picture/statistics";
import { oneLine, shorten, visible } from "../picture/text";
import { familyOf, frameEnd, frameOf, windowOf } from "../state/select";
import type { Loaded } from "../state/store";
import { Action, click } from "./controls";
import { useFields, useSelect } from "./useFields";

const ICONS = {
  rewind: "M3 3h2v10H3zM13 3v10L6 8z",
  back: "M11 3v10L4 8z",
  on: "M5 3v10l7-5z",
  play: "M4 2v12l10-6z",
  pause: "M3 2h4v12H3zM9 2h4v12H9z",
};
const STRIP_TOKENS = 160;
const SPEEDS = [0.25, 0.5, 1, 2, 4];

const Icon = ({ name }: { name: keyof typeof ICONS }) => (
  <svg viewBox="0 0 16 16" className="icon" aria-hidden>
    <path d={ICONS[name]} />
  </svg>
);

const Token = memo(function Token({
  text,
  position,
  classes,
  line,
}: {
  text: string;
  position: number;
  classes: string;
  line: string | null;
}) {
  return (
    <button
      type="button"
      tabIndex={-1}
      className={`token ${classes}`}
      title={line ? `token ${position}` : "Sampled last, and not fed to the model"}
      disabled={!line}
      onClick={() => line && click(line)}
    >
      {visible(text)}
    </button>
  );
});

function Branches(): ReactNode {
  const family = useSelect(familyOf);
  const { run: current, compare } = useFields("run", "compare");
  if (family.length < 2) return null;
  return (
    <div className="branches" aria-label="Branches">
      {family.map(({ number, parent, at, tokens }) => {
        const from = at ?? Math.min(...family.flatMap((run) => run.at ?? []));
        return (
          <div className="row" key={number}>
            <Action line={`show ${number}`} pressed={number === current} className="grow mono clip">
              <span className="faint">
                {parent === null ? `${number} original` : `${number} from ${parent} at token ${from}`} …
                {oneLine(tokens.slice(Math.max(0, from - 3), from))}
              </span>
              {shorten(oneLine(tokens.slice(from)), 140)}
            </Action>
            {number !== current && (
              <Action
                line={compare === number ? "compare off" : `compare ${number}`}
                pressed={compare === number}
                className="small"
              >
                Compare
              </Action>
            )}
          </div>
        );
      })}
    </div>
  );
}

export function Timeline({ loaded: { info } }: { loaded: Loaded }): ReactNode {
  const { position, playing, speed, connection, busy } = useFields(
    "position",
    "playing",
    "speed",
    "connection",
    "busy",
  );
  const aligned = useSelect((state) => state.details.difference?.header.aligned);
  const [first, stop] = windowOf(position, info.tokens.length, STRIP_TOKENS, STRIP_TOKENS / 4);
  const strip = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const [row, token] = [strip.current, strip.current?.querySelector<HTMLElement>(".focus")];
    if (!row || !token) return;
    const left = token.offsetLeft - row.scrollLeft;
    if (left < 60 || left > row.clientWidth - 160) row.scrollLeft = token.offsetLeft - row.clientWidth * 0.7;
  }, [position, info]);

  const moveTo = (at: number) => (at >= info.prompt_length - 1 ? `seek ${frameOf(info, at)}` : `token ${at}`);
  const classesAt = (at: number) =>
    [
      at < info.prompt_length ? "prompt" : "generated",
      at === position && "focus",
      at > frameEnd(info, position) && "future",
      aligned?.[at] === null && "unmatched",
    ]
      .filter(Boolean)
      .join(" ");
  return (
    <div className="timeline" role="group" aria-label="Timeline">
      <div className="row">
        <div className="segments">
          <Action line="rewind" hint="Home" label="Rewind">
            <Icon name="rewind" />
          </Action>
          <Action
            line={position === firstPosition() ? `token ${position - 1}` : "step -1"}
            hint="←"
            label="Step back"
            disabled={position === 0}
          >
            <Icon name="back" />
          </Action>
          <Action line={playing ? "pause" : "play"} hint="Space" label={playing ? "Pause" : "Play"} className="primary">
            <Icon name={playing ? "pause" : "play"} />
          </Action>
          <Action line="step" hint="→" label="Step on" disabled={position === info.n_positions - 1}>
            <Icon name="on" />
          </Action>
        </div>
        <select aria-label="Speed" value={speed} onChange={(event) => click(`play ${event.target.value}`)}>
          {[...new Set([...SPEEDS, speed])].map((each) => (
            <option key={each} value={each}>
              {each}×
            </option>
          ))}
        </select>
        <input
          className="grow"
          type="range"
          aria-label="Token"
          min={0}
          max={info.n_positions - 1}
          value={position}
          onChange={(event) => void dispatch(moveTo(Number(event.target.value)), "click", true)}
        />
        <output className="mono faint">
          frame {frameOf(info, position)}/{info.n_frames - 1} · token {position}
        </output>
        {connection !== "replay" && info.model.task !== "classify" && (
          <Action line={`branch ${position + 1}`} disabled={busy !== null}>
            Branch here
          </Action>
        )}
      </div>
      <div className="tokens" ref={strip}>
        {first > 0 && <Token text={`(${first} more)`} position={first - 1} classes="more" line={moveTo(first - 1)} />}
        {range(first, stop).map((at) => (
          <Token
            key={at}
            text={info.tokens[at] ?? ""}
            position={at}
            classes={classesAt(at)}
            line={at < info.n_positions ? moveTo(at) : null}
          />
        ))}
      </div>
      <Branches />
    </div>
  );
}
