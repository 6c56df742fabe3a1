/** The controls that ask why: on a token under the pointer, on the predictions, in the timeline and in the toolbar. */

import { type ReactNode, useEffect, useState } from "react";

import type { Ranking } from "../charts/chart";
import { RANKING_HEAD, RANKING_PITCH } from "../charts/chartSvg";
import { predictionsAt } from "../explore/state/select";
import { source } from "../shell/state/sources";
import { getState, type State } from "../shell/state/store";
import { useTrack } from "../shell/Timeline";
import { Action, click } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { whyNextLine, whyPredictionLine, whyRangeLine, whyTokenLine } from "./lines";
import { quoted } from "./names";
import { askedInView } from "./state/select";
import { answeredAt, embeds } from "../shell/state/traits";
import { Likeness } from "./panel/Likeness";

/** The timeline's tokens and a reply's words carry their positions. */
const TOKENS = ".tokens [data-token], .reply-text [data-token]";
const positionOf = (element: Element): number => Number(element.getAttribute("data-token"));

/** A replay answers only what was asked before it was made, and a pooled head predicts no token. */
function canAsk(state: State, position: number): boolean {
  const info = state.workspace === "explore" ? state.loaded?.info : undefined;
  if (position < 0 || info?.model.traits.pooled || position < (info?.image?.positions.at(-1) ?? 0)) return false;
  const held = state.connection === "replay" ? source().heldWhys : null;
  return held?.some(({ report }) => report.question.position === position) ?? true;
}

/** Whether the token at a position can be asked about. */
const canAskOf = (state: State, token: number): boolean =>
  canAsk(state, answeredAt(state.workspace === "explore" ? state.loaded?.info : undefined, token));

/** The selected words, if the pointer is on one of them, or else just this one. */
function spanAt(token: Element): [number, number] {
  const selection = getSelection();
  const selected =
    selection?.isCollapsed === false
      ? [...document.querySelectorAll(TOKENS)].filter((each) => selection.containsNode(each, true))
      : [];
  const positions = (selected.includes(token) ? selected : [token]).map(positionOf);
  return [Math.min(...positions), Math.max(...positions)];
}

/** One button for all tokens, which follows the pointer. With Shift it reaches from the why on show to here. */
export function TokenWhy(): ReactNode {
  const [at, setAt] = useState<{ span: [number, number]; left: number; top: number } | null>(null);
  useEffect(() => {
    const point = ({ target, shiftKey, buttons }: PointerEvent) => {
      if (!(target instanceof Element) || target.closest(".why-pill")) return;
      const token = buttons ? null : target.closest(TOKENS);
      const [state, box] = [getState(), token?.getClientRects()[0]];
      if (!token || !box || !canAskOf(state, positionOf(token))) return setAt(null);
      const from = shiftKey ? askedInView(state)?.ask.position : null;
      const reach: [number, number] = typeof from === "number" ? [from + 1, positionOf(token)] : spanAt(token);
      const single = state.workspace === "explore" && !state.loaded?.info.model.traits.generates;
      const span: [number, number] = single ? [positionOf(token), positionOf(token)] : reach;
      setAt({ span, left: box.left + box.width / 2, top: box.top });
    };
    const [stop, hide] = [new AbortController(), () => setAt(null)];
    for (const name of ["pointerover", "pointerup"] as const) addEventListener(name, point, stop);
    addEventListener("scroll", hide, { capture: true, signal: stop.signal });
    return () => stop.abort();
  }, []);
  if (!at) return null;
  const count = Math.abs(at.span[1] - at.span[0]) + 1;
  return (
    <div className="why-pill" style={{ left: at.left, top: at.top }}>
      <Action line={whyRangeLine(...at.span)} perform={(line) => (setAt(null), click(line))}>
        {count > 1 ? `Why these ${count}?` : "Why?"}
      </Action>
    </div>
  );
}

/** For the token in focus, where there is no pointer to hover with. In Chat that is the word being said. */
export function FocusWhy({ next = false }: { next?: boolean }): ReactNode {
  const position = useTrack()?.position ?? 0;
  const able = useSelect((state) => (next ? canAsk : canAskOf)(state, position));
  return (
    <Action line={next ? whyNextLine(position) : whyTokenLine(position)} hint={next ? "W" : undefined} disabled={!able}>
      Why this {next ? "word" : "token"}?
    </Action>
  );
}

/** The model's own choice after the token in focus. */
export function NextWhy({ className }: { className: string }): ReactNode {
  const state = useFields("loaded", "position", "details");
  const pooled = Boolean(state.loaded?.info.model.traits.pooled);
  const able = useSelect((now) => pooled || canAsk(now, now.position));
  const info = state.loaded?.info;
  const said =
    info?.model.traits.generates && state.position + 1 >= info.prompt_length
      ? info.tokens[state.position + 1]
      : undefined;
  const answer = said ?? predictionsAt(state)?.[0]?.token;
  if (!able || answer === undefined) return null;
  return (
    <Action line={pooled ? "why" : whyNextLine(state.position)} hint="W" className={`clip why-shrinks ${className}`}>
      Why {quoted(answer)}?
    </Action>
  );
}

/** Laid over the chart of the predictions, row for row. */
export function PredictionWhys({ chart }: { chart: Ranking }): ReactNode {
  const state = useFields("loaded", "position", "details", "connection");
  const pooled = Boolean(state.loaded?.info.model.traits.pooled);
  const able = useSelect((now) => now.connection !== "replay" && (pooled || canAsk(now, now.position)));
  const [position, first] = [pooled ? 0 : state.position, chart.rows[0]];
  if (!able || !first) return null;
  return (
    <div className="why-predictions">
      {chart.columns.length > 1 && <div style={{ flexGrow: RANKING_HEAD }} />}
      {chart.rows.map(({ id, token }) => (
        <div key={id} style={{ flexGrow: RANKING_PITCH }}>
          <Action line={whyPredictionLine(position, id)} label={`Why ${quoted(token)}?`}>
            Why?
          </Action>
          {id !== first.id && (
            <Action
              line={`${whyPredictionLine(position, first.id)} --against #${id}`}
              label={`Why ${quoted(first.token)} rather than ${quoted(token)}?`}
            >
              Why not?
            </Action>
          )}
        </div>
      ))}
    </div>
  );
}

/** While Why is on, for a run that hasn't been asked about. */
export function Invitation(): ReactNode {
  const { connection, busy, loaded } = useFields("connection", "busy", "loaded");
  if (embeds(loaded?.info.model) && !busy) return <Likeness />;
  const hint = "Or point at any token in the timeline, and press the “Why?” above it.";
  return (
    <section aria-label="Answer" className="why-lead">
      <header>
        <h2>{busy ? `${busy.label}…` : "Why did it say that?"}</h2>
      </header>
      {!busy && (
        <>
          <div className="row why-actions">
            <NextWhy className="primary why-main" />
          </div>
          <p className="faint">
            {connection === "replay"
              ? "A replay holds only the whys that were asked before it was made."
              : !loaded?.info.model.traits.pooled && hint}
          </p>
        </>
      )}
    </section>
  );
}

/** In the toolbar: Why on or off, and which of its two views is on show. */
export function WhySwitch({ webGl }: { webGl: boolean }): ReactNode {
  const [{ why, connection }, asked] = [useFields("why", "connection"), useSelect(askedInView)];
  if (connection === "replay" && !why.asked.length) return null;
  return (
    <div className="segments" role="group" aria-label="Why">
      <Action line={why.on ? "why off" : "why on"} pressed={why.on}>
        Why?
      </Action>
      {asked && webGl && (
        <Action line={`why view ${why.view === "graph" ? "model" : "graph"}`} hint="G">
          {why.view === "graph" ? "Show in 3D" : "Show as a graph"}
        </Action>
      )}
    </div>
  );
}
