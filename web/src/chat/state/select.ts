/** What follows from the chat's state. */

import type { Column, HeldEntry, LensInfo, Trace } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { heldAs } from "../../shell/state/sources";
import type { State } from "../../shell/state/store";
import { type Heard, LENS_IDS, type Picked, type Reply, type Turn } from "./types";

export type ChatInputs = Pick<State, "chat" | "heard" | "status">;

export interface Place {
  turn: Turn;
  reply: Reply;
  /** As commands spell it: "2.1" is the second turn's first reply. */
  address: string;
}

export const placesOf = (turns: Turn[]): Place[] =>
  turns.flatMap((turn, t) => turn.replies.map((reply, r) => ({ turn, reply, address: `${t + 1}.${r + 1}` })));

export const shownPlace = ({ chat }: Pick<State, "chat">): Place | undefined =>
  placesOf(chat.turns).find(({ reply }) => reply.recording === chat.shown);

export function requireChat(state: State): Place {
  const place = shownPlace(state);
  if (place) return place;
  throw new Refusal(
    state.connection === "replay" ? "This replay holds no chat." : "There is no reply yet. Send a message first.",
  );
}

export const chosenOf = (turn: Turn | undefined): Reply | undefined => turn?.replies[turn.chosen];

/** What a branch is set beside: the reply that was changed, which may hold a change itself. A control has its change's. */
export function baseOf(turn: Turn, reply: Reply): Reply | undefined {
  const parent = turn.replies.find((other) => other.recording === reply.parent);
  return reply.kind === "control" ? turn.replies.find((other) => other.recording === parent?.parent) : parent;
}

/** As a caption names a reply of the turn at `address`. Only the unchanged one is "the original". */
export const nameIn = ({ turn, address }: Place, reply: Reply): string =>
  reply.kind === "original" ? "the original" : `reply ${parseInt(address)}.${turn.replies.indexOf(reply) + 1}`;

/** What a change to this reply is made on top of, unless it is the original. */
export const stackingNote = ({ reply, address }: Place): string | null =>
  reply.kind === "original"
    ? null
    : `It adds to the ${reply.kind === "control" ? "random change" : "change"} in reply ${address}.`;

type Progress = Pick<State, "chat" | "status" | "heardProblems">;

/** A reply with no ending is still being written, unless its model has gone or the server can't find it. */
export const isUnderWay = ({ status, heardProblems }: Progress, { ending, model, recording }: Reply): boolean =>
  ending === null &&
  Boolean(heldAs({ status }, model)) &&
  !LENS_IDS.some((lens) => heardProblems[`${recording}/${lens}`]);

export const unfinishedReply = (state: Progress): Reply | undefined =>
  state.chat.turns.flatMap((turn) => turn.replies).find((reply) => isUnderWay(state, reply));

/** The held model that wrote the reply on show. Before the first reply, the current one. */
export const readerOf = (state: ChatInputs): HeldEntry | undefined =>
  heldAs(state, shownPlace(state)?.reply.model ?? state.status?.model?.fingerprint);

export const readable = (state: ChatInputs): boolean => readerOf(state) !== undefined;

/** The lenses on offer, best first. Without the reply's model, those that it has already been read with. */
export const lensesOf = (state: ChatInputs): LensInfo[] =>
  readerOf(state)?.lenses ?? LENS_IDS.flatMap((id) => state.heard[state.chat.shown ?? ""]?.[id]?.lens ?? []);

export function shownLenses(state: ChatInputs, offered = lensesOf(state)): LensInfo[] {
  const chosen = state.chat.lenses.flatMap((id) => offered.filter((lens) => lens.id === id));
  return chosen.length ? chosen : offered.slice(0, 1);
}

export const heardOf = ({ chat, heard }: ChatInputs, lens: LensInfo | undefined): Heard | undefined =>
  lens && heard[chat.shown ?? ""]?.[lens.id];

const NO_COLUMNS: Column[] = [];

/** The tokens of the reply on show are the same through any lens, so they come from the one that has got furthest. */
export function furthest({ chat, heard }: Pick<State, "chat" | "heard">): Heard | undefined {
  const progress = (each: Heard) => each.columns.length + Number(each.complete);
  return Object.values(heard[chat.shown ?? ""] ?? {}).sort((a, b) => progress(b) - progress(a))[0];
}

export const columnsOf = (state: Pick<State, "chat" | "heard">): Column[] => furthest(state)?.columns ?? NO_COLUMNS;

export const tokensSaid = (columns: Column[]): number => columns.filter(({ said }) => said !== null).length;

/** Whether the reply was stopped before the lens had read this token. */
export const isUnread = ({ words }: Column): boolean => words.every((cell) => !cell.length);

/** The playhead, within the columns that have arrived. */
export function playheadOf(state: Pick<State, "chat" | "heard">): number {
  const columns = columnsOf(state);
  return Math.max(columns[0]?.position ?? 0, Math.min(state.chat.position, columns.at(-1)?.position ?? 0));
}

export const columnAt = (columns: Column[], position: number): Column | undefined =>
  columns[position - (columns[0]?.position ?? 0)];

export const atTheEnd = (state: Pick<State, "chat" | "heard">): boolean =>
  Boolean(furthest(state)?.complete) && playheadOf(state) === columnsOf(state).at(-1)?.position;

export const isWithheld = ({ chat }: Pick<State, "chat">, reply: Reply | undefined): boolean =>
  chat.hold && reply !== undefined && (reply.ending === null || chat.withheld.includes(reply.recording));

export const shownIsWithheld = (state: Pick<State, "chat">): boolean => isWithheld(state, shownPlace(state)?.reply);

/** The token given at a position, as it may be shown. The first generating column's is still the prompt's. */
export function tokenAt(columns: Column[], position: number, withheld: boolean): string {
  const ofReply = columnAt(columns, position - 1)?.phase === "generating";
  return withheld && ofReply ? "•••" : (columnAt(columns, position)?.token ?? "");
}

/** A lens that is being fitted changes under the same id. */
export const editionOf = ({ n_prompts, origin }: LensInfo): string => `${n_prompts} ${origin}`;

/** It holds the reply's text, since one that was made again may have come out differently. */
export const traceKey = ({ chat }: Pick<State, "chat">, heard: Heard): string =>
  [chat.shown, chat.word?.id, heard.columns.length, editionOf(heard.lens), shownPlace({ chat })?.reply.text].join("/");

/** The picked word's exact numbers, if they are in and are of these very columns. */
export function traceOf(state: Pick<State, "chat" | "traces">, heard: Heard): Trace | null {
  const held = state.traces[heard.lens.id];
  const trace = held?.key === traceKey(state, heard) ? held.trace : null;
  return trace && editionOf(trace.lens) === editionOf(heard.lens) ? trace : null;
}

const vocabularies = new WeakMap<Column[], Map<number, string>>();

/** Every word that the lenses on show have listed in this turn. */
export function listedWords(state: ChatInputs): Picked[] {
  const entries = shownLenses(state).flatMap((lens) => {
    const columns = heardOf(state, lens)?.columns ?? NO_COLUMNS;
    const words = () => columns.flatMap((column) => column.words.flat());
    const found = vocabularies.get(columns) ?? new Map(words().map(({ id, text }) => [id, text.trim()]));
    vocabularies.set(columns, found);
    return [...found];
  });
  return [...new Map(entries)].map(([id, text]) => ({ id, text }));
}
