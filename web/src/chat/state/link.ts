/** A moment of a chat in the address. It means something where that chat is open: in a replay, or in the same tab. */

import type { State } from "../../shell/state/store";
import { showing, withChat } from "./reducers";
import { columnsOf, placesOf, playheadOf } from "./select";
import { type ChatWork, LENS_IDS } from "./types";

type ChatLink = Pick<ChatWork, "shown" | "position" | "lenses" | "word" | "view" | "damping">;

export function chatFields(state: State): [string, unknown][] {
  const { shown, position, lenses, word, view, damping } = state.chat;
  if (!shown || state.workspace !== "chat") return [];
  return [
    ["reply", shown],
    ["at", columnsOf(state).length ? playheadOf(state) : position],
    ["lens", lenses.join("_") || null],
    ["word", word?.id],
    ["trace", view === "trace" || null],
    ["raw", !damping || null],
  ];
}

function readChatFields(fields: URLSearchParams): ChatLink | null {
  const whole = (name: string) => (/^\d{1,10}$/.test(fields.get(name) ?? "") ? Number(fields.get(name)) : null);
  const [shown, id] = [fields.get("reply"), whole("word")];
  if (!shown) return null;
  const named = new Set(fields.get("lens")?.split("_"));
  return {
    shown,
    position: whole("at") ?? 0,
    lenses: [...named].flatMap((name) => LENS_IDS.filter((lens) => lens === name)).slice(0, 2),
    word: id === null ? null : { id, text: "" },
    view: fields.has("trace") ? "trace" : "cloud",
    damping: !fields.has("raw"),
  };
}

/** A link gives a word by its id alone, so that it can't put another word's name on the numbers. */
export function followChatLink(state: State, fields: URLSearchParams): Partial<State> {
  const link = readChatFields(fields);
  const reply = placesOf(state.chat.turns).find((place) => place.reply.recording === link?.shown)?.reply;
  if (!link || !reply) return {};
  const listed = Object.values(state.heard[link.shown ?? ""] ?? {}).flatMap(({ columns }) =>
    columns.flatMap((column) => column.words.flat()),
  );
  const { word: picked } = { ...state.chat, ...showing(state, reply) };
  const found = [picked, ...listed].find((word) => word && word.id === link.word?.id);
  const word = found ? { id: found.id, text: found.text.trim() } : null;
  return { ...withChat(state, { ...link, word, view: word ? link.view : "cloud" }), following: false };
}
