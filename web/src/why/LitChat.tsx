/** The conversation, lit by the shares of the why on show in Chat. */

import { type CSSProperties, type ReactNode, useMemo } from "react";

import { printable } from "../charts/text";
import { chosenOf, columnsOf, shownPlace } from "../chat/state/select";
import type { Turn } from "../chat/state/types";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { inkOf, largest } from "./colours";
import { shareText } from "./panel/LitText";
import { askedOf } from "./state/select";
import { type LitPiece, locate } from "./text";

export interface Look {
  style?: CSSProperties;
  title?: string;
  "data-asked"?: true;
}

export type LitTurn = Record<"user" | "reply", LitPiece[] | null>;

/** Fainter than this, a word keeps the page's own background. */
const LEAST_LIT = 0.03;

const useReport = () =>
  useSelect((state) => state.whyAnswers[askedOf(state, state.chat.shown)?.number ?? -1]?.report ?? null);

function lookOf(report: ReturnType<typeof useReport>): (position: number) => Look {
  if (!report) return () => ({});
  const [{ token_shares: shares, question }, most] = [report, largest(report.token_shares)];
  return (position) => {
    const share = shares[position];
    const asked =
      !question.part && position > question.position && position <= question.position + question.target_ids.length;
    return {
      ...(share !== undefined && { title: shareText(share) }),
      ...(share !== undefined && Math.abs(share) >= LEAST_LIT * most && { style: inkOf(share, most) }),
      ...(asked && { "data-asked": true }),
    };
  };
}

/** How the token at a position looks. Nothing while no why is on show. */
export function useLook(): (position: number) => Look {
  const report = useReport();
  return useMemo(() => lookOf(report), [report]);
}

/** The messages that led to the reply on show, by their turn: the user's, and the reply that the chat went on from. */
export function useLitTurns(): Map<Turn, LitTurn> {
  const [report, state] = [useReport(), useFields("chat", "heard")];
  const [turns, last] = [state.chat.turns, shownPlace(state)?.turn];
  const replyFrom = columnsOf(state).find(({ said }) => said !== null)?.position;
  return useMemo(() => {
    if (!report || !last || replyFrom === undefined) return new Map();
    const read = turns.slice(0, turns.indexOf(last) + 1);
    const messages = read.flatMap((turn) => [turn.user, turn === last ? "" : (chosenOf(turn)?.text ?? "")]);
    const found = locate(report.tokens, messages, replyFrom + 1);
    return new Map(read.map((turn, at) => [turn, { user: found[2 * at] ?? null, reply: found[2 * at + 1] ?? null }]));
  }, [report, turns, last, replyFrom]);
}

export function LitMessage({ pieces }: { pieces: LitPiece[] }): ReactNode {
  const lookAt = useLook();
  return pieces.map(({ text, position }) => (
    <span key={position} className="why-lit" {...lookAt(position)}>
      {printable(text)}
    </span>
  ));
}
