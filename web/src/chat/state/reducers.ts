/** Pure changes of the chat's state. */

import type { ChatReplay, Words } from "../../api/messages.generated";
import type { State } from "../../shell/state/store";
import { chosenOf, placesOf, shownPlace } from "./select";
import { type ChatWork, type Heard, type Reply, saved, type Turn } from "./types";

/** A position that means the last one, whatever that turns out to be. */
export const THE_END = 1e9;

export const withChat = (state: Pick<State, "chat">, changes: Partial<ChatWork>): Pick<State, "chat"> => ({
  chat: { ...state.chat, ...changes },
});

/** A word is a token id, which means another word to another model, so it stays picked only within one. */
export function showing(state: Pick<State, "chat">, reply: Reply): Partial<ChatWork> {
  const foreign = shownPlace(state)?.reply.model !== reply.model;
  return { shown: reply.recording, ...(foreign && { word: null, view: "cloud" }) };
}

/** One lens's columns after one more message of the same request. */
export const gather = (before: Heard | undefined, words: Words): Heard => ({
  lens: words.lens,
  columns: [...(before?.columns ?? []), ...words.columns],
  reused: words.reused,
  complete: words.stop_reason !== null || words.final,
});

/** Lenses arrive one after another, so a reply's text only grows until its last word is in. */
function withText(reply: Reply, words: Words): Reply {
  const { reply: text, sections = [], edited_layers: layers, stop_reason, notice } = words;
  if (stop_reason !== null) return { ...reply, text, sections, layers, ending: stop_reason, notice };
  return reply.ending === null && text.length > reply.text.length ? { ...reply, text, sections, layers } : reply;
}

export function hear(state: Pick<State, "chat" | "heard">, words: Words, heard: Heard): Pick<State, "chat" | "heard"> {
  const turns = state.chat.turns.map((turn) =>
    turn.replies.some((reply) => reply.recording === words.recording)
      ? {
          ...turn,
          replies: turn.replies.map((reply) => (reply.recording === words.recording ? withText(reply, words) : reply)),
        }
      : turn,
  );
  // A lost reply that was made again may have come out differently, and the other lenses then read the old one.
  const before = placesOf(state.chat.turns).find(({ reply }) => reply.recording === words.recording)?.reply;
  const remade = words.stop_reason !== null && before?.ending && before.text !== words.reply;
  const lenses = { ...(!remade && state.heard[words.recording]), [words.lens.id]: heard };
  return { ...withChat(state, { turns }), heard: { ...state.heard, [words.recording]: lenses } };
}

/** Add a reply to the turn that holds its parent, or else as a new turn that answers `user`. */
export function addReply({ turns }: ChatWork, reply: Reply, user: string, images: Turn["images"] = []): Turn[] {
  if (reply.parent === null) return [...turns, { user, ...(images.length && { images }), replies: [reply], chosen: 0 }];
  return turns.map((turn) =>
    turn.replies.some((other) => other.recording === reply.parent)
      ? { ...turn, replies: [...turn.replies, reply] }
      : turn,
  );
}

/** Put the chat aside, and go on with `turns`. */
export function turnTo(state: State, turns: Turn[], earlier = state.chat.earlier): Partial<State> {
  const kept = new Set(turns.flatMap((turn) => turn.replies.map((reply) => reply.recording)));
  return {
    ...withChat(state, {
      turns,
      earlier: state.chat.turns.length ? [...earlier, state.chat.turns] : earlier,
      shown: chosenOf(turns.at(-1))?.recording ?? null,
      position: THE_END,
      word: null,
      view: "cloud",
      withheld: [],
    }),
    heard: Object.fromEntries(Object.entries(state.heard).filter(([recording]) => kept.has(recording))),
    following: false,
    playing: false,
  };
}

/** A replay holds every column of its chat, so nothing is left to fetch. It opens where the last reply begins. */
export function chatOfReplay({ turns, words, models }: ChatReplay, model: string): Partial<State> {
  const blank = { text: "", sections: [], ending: "max_tokens", notice: null };
  const filled = turns.map((turn) => ({
    ...turn,
    images: turn.images ?? undefined,
    replies: turn.replies.map((reply) => ({ ...reply, ...blank, model: models?.[reply.recording] ?? model })),
  }));
  const shown = chosenOf(filled.at(-1))?.recording ?? null;
  const columns = words.find((each) => each.recording === shown)?.columns;
  const position = columns?.find((column) => column.phase === "generating")?.position ?? 0;
  let state: Pick<State, "chat" | "heard"> = {
    chat: { ...saved.parse({}).chat, turns: filled, shown, position },
    heard: {},
  };
  for (const each of words) state = hear(state, each, { ...gather(undefined, each), complete: true });
  return { ...state, workspace: "chat" };
}
