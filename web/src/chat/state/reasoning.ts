/** A model that reasons before it answers: how much it may, and which part of a reply is which. */

import type { Chat, ChatMessage, Section, ThinkingChoice } from "../../api/messages.generated";
import type { State } from "../../shell/state/store";
import type { Reply } from "./types";

/** The choice in force. Undefined if the model's template offers none. */
export const thinkingOf = ({ chat, status }: Pick<State, "chat" | "status">): ThinkingChoice | undefined =>
  status?.thinking.find(({ name }) => name === chat.thinking) ?? status?.thinking[0];

/** What to add to a job whose prompt is a chat. */
export function thinkingOptions(state: Pick<State, "chat" | "status">): Pick<Chat, "template_options"> {
  const choice = thinkingOf(state);
  return choice ? { template_options: choice.template_options } : {};
}

function textOf({ sections }: Reply, kinds: Section["kind"][]): string {
  const chosen = sections.filter(({ kind }) => kinds.includes(kind));
  return chosen.map(({ text }) => text).join("\n\n");
}

export const answerOf = (reply: Reply): string => (reply.sections.length ? textOf(reply, ["content"]) : reply.text);

/** No tool is ever run here, so a call counts as part of the reasoning. */
export const reasoningOf = (reply: Reply): string => textOf(reply, ["reasoning", "call"]);

/** The reply as the next turn gets it. */
export function asMessage(reply: Reply | undefined): ChatMessage {
  if (!reply) return { role: "assistant", content: "" };
  const reasoning = reasoningOf(reply);
  return { role: "assistant", content: answerOf(reply), ...(reasoning && { reasoning_content: reasoning }) };
}
