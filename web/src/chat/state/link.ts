/** A moment of a chat in the address. It means something where that chat is open: in a replay, or in the same tab. */

import type { State } from "../../shell/state/store";
import { showing, withChat } from "./reducers";
import { columnsOf, placesOf, playheadOf } from "./select";
import { LENS_IDS } from "./types";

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

/** A link gives a word by its id alone, so that it can't put another word's name on the numbers. */
export function followChatLink(state: State, fields: URLSearchParams): Partial<State> {
  const reply = placesOf(state.chat.turns).find((place) => place.reply.recording === fields.get("reply"))?.reply;
  if (!reply) return {};
  const whole = (name: string) => (/^\d{1,10}$/.test(fields.get(name) ?? "") ? Number(fields.get(name)) : null);
  const columns = Object.values(state.heard[reply.recording] ?? {}).flatMap((heard) => heard.columns);
  const { word: picked } = { ...state.chat, ...showing(state, reply) };
  const found = [picked, ...columns.flatMap(({ words }) => words.flat())].find((word) => word?.id === whole("word"));
  const named = new Set(fields.get("lens")?.split("_"));
  const linked = withChat(state, {
    shown: reply.recording,
    position: whole("at") ?? 0,
    lenses: [...named].flatMap((name) => LENS_IDS.filter((lens) => lens === name)).slice(0, 2),
    word: found ? { id: found.id, text: found.text.trim() } : null,
    view: found && fields.has("trace") ? "trace" : "cloud",
    damping: !fields.has("raw"),
  });
  return { ...linked, following: false };
}
