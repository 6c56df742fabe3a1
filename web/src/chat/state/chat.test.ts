import { expect, test } from "vitest";

import "../../workspaces";
import type { Column, Words } from "../../api/messages.generated";
import { fromLink, toLink } from "../../shell/state/link";
import { initialWork, parseWork, workOf } from "../../shell/state/saved";
import { getState, type State } from "../../shell/state/store";
import { trackOf } from "../../shell/state/track";
import { followChatLink } from "./link";
import { chatOfReplay, gather, hear, turnTo, withChat } from "./reducers";

const column = (position: number): Column => ({
  position,
  token: `t${position}`,
  phase: position < 6 ? "reading" : "generating",
  template: false,
  said: position < 6 ? null : `t${position + 1}`,
  text: position < 6 ? "" : `t${position + 1}`,
  words: [[{ id: 5, text: "five", prob: 0.5, weight: 1, echo: false }]],
});
const words = (positions: number[], more: Partial<Words> = {}) =>
  ({
    recording: "r",
    lens: { id: "logit" },
    columns: positions.map(column),
    reply: "t7t8",
    stop_reason: "stop_token",
    notice: null,
    final: false,
    ...more,
  }) as Words;
const reply = { recording: "r", kind: "original" as const, label: "", parent: null, position: null };
const turns = [{ user: "Hi", replies: [reply], chosen: 0 }];
const opened: State = { ...getState(), ...chatOfReplay({ turns, words: [words([4, 5, 6, 7])] }, "tiny") };

test("a replay opens in Chat where the reply begins, and every token of the turn is a frame", () => {
  expect(trackOf(opened)).toMatchObject({ first: 4, last: 7, frames: 4, position: 6, growing: false });
  expect(opened.chat.turns[0]?.replies[0]).toMatchObject({ text: "t7t8", ending: "stop_token" });
});

test("columns add up, and a second lens that is still catching up doesn't shorten the reply", () => {
  const first = words([4, 5], { lens: { id: "jacobian" } as Words["lens"], reply: "", stop_reason: null });
  const heard = gather(gather(undefined, first), { ...first, columns: [column(6)] });
  expect([heard.columns.length, heard.complete]).toEqual([3, false]);
  expect(hear(opened, first, heard).chat.turns[0]?.replies[0]?.text).toBe("t7t8");
});

test("a held reply's tokens are hidden from the track, and the prompt's are not", () => {
  const track = trackOf({ ...opened, ...withChat(opened, { hold: true, withheld: ["r"] }) });
  expect([6, 7].map((at) => track?.tokenAt(at))).toEqual(["t6", "•••"]);
});

test("a new chat puts the old one aside", () => {
  expect(turnTo(opened, []).chat).toMatchObject({ turns: [], earlier: [opened.chat.turns], shown: null });
});

test("a chat is saved with the tab's work, and work from before there were chats still opens", () => {
  const saved = JSON.parse(JSON.stringify(workOf(opened)));
  expect(parseWork(saved)).toEqual(workOf(opened));
  expect(parseWork({ ...saved, chat: undefined, workspace: undefined })).toMatchObject({
    workspace: "explore",
    chat: initialWork().chat,
  });
  expect(parseWork({ ...saved, chat: { ...saved.chat, turns: [{ ...saved.chat.turns[0], chosen: 1 }] } })).toBeNull();
});

test("a link leads back to the same moment, and one to another chat changes nothing", () => {
  const moment = { position: 5, word: { id: 5, text: "five" }, view: "trace" as const, damping: false };
  const linked = fromLink(toLink({ ...opened, ...withChat(opened, moment) }));
  expect(linked.get("workspace")).toBe("chat");
  expect(followChatLink(opened, linked).chat).toMatchObject(moment);
  expect(followChatLink(opened, fromLink("#workspace=chat&reply=other"))).toEqual({});
});

test("a reply that was made again and came out differently drops what other lenses read of the old one", () => {
  const again = (reply: string) => words([4, 5, 6], { lens: { id: "jacobian" } as Words["lens"], reply });
  const lenses = (reply: string) =>
    Object.keys(hear(opened, again(reply), gather(undefined, again(reply))).heard.r ?? {});
  expect([lenses("t7t8"), lenses("other")]).toEqual([["logit", "jacobian"], ["jacobian"]]);
});
