/** Commands for the conversation. */

import { oneLine, plural, shorten } from "../../charts/text";
import { offering, Refusal } from "../../api/source";
import { answerOf, reasoningOf, thinkingOf } from "../state/reasoning";
import { showing, THE_END, turnTo, withChat } from "../state/reducers";
import { chosenOf, isWithheld, type Place, placesOf, playheadOf, requireChat } from "../state/select";
import { send } from "../state/speaking";
import type { Reply, Turn } from "../state/types";
import { toScene } from "../../features/state/select";
import { adopt } from "../../explore/state/recordings";
import { requireIdle, restore } from "../../shell/state/recordings";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { atFirst, wholeIn } from "../../shell/commands/arguments";
import type { Command } from "../../shell/commands/registry";
import { samplingOf } from "../../explore/commands/running";

const group = "Chat";
const flags = { max_tokens: "value", temperature: "value", seed: "value" } as const;
const ENDINGS: Record<string, string> = { cancelled: "Stopped.", max_tokens: "Cut off at the token limit." };

/** Why a reply ends where it does, unless the model itself ended it. */
export function endingOf(reply: Reply): string | null {
  if (reply.ending === "max_tokens" && reply.sections.length && !answerOf(reply))
    return "Cut off at the token limit while still reasoning. Allow more tokens to get an answer.";
  return reply.notice ?? ENDINGS[reply.ending ?? ""] ?? null;
}

export function replyText(reply: Reply): string {
  if (isWithheld(getState(), reply)) return "(held back until the playhead reaches the end)";
  const [reasoning, answer] = [reasoningOf(reply), answerOf(reply)];
  const said = reasoning ? [`Reasoning: ${reasoning}`, answer && `Answer: ${answer}`] : [answer || "(nothing)"];
  return [...said, endingOf(reply)].filter(Boolean).join("\n");
}

/** For a list, where reasoning would crowd out the answer. */
const gistOf = (reply: Reply): string =>
  replyText(answerOf(reply) ? { ...reply, text: answerOf(reply), sections: [] } : reply);

function placeAt(address: string): Place {
  requireChat(getState());
  const { turns } = getState().chat;
  const chosen = /^\d+$/.test(address) ? chosenOf(turns[Number(address) - 1]) : undefined;
  const found = placesOf(turns).find((place) => place.address === address || place.reply === chosen);
  if (!found) throw new Refusal(`There is no reply ${address}. \`reply\` lists them.`);
  return found;
}

/** Within a turn the playhead stays, so that the same token can be seen in each branch. */
function show({ turn, reply }: Place): void {
  setState((state) => {
    const stays = requireChat(state).turn === turn && !state.following;
    const position = stays ? state.chat.position : THE_END;
    const withheld = isWithheld(state, reply) && !stays;
    return {
      ...withChat(state, { ...showing(state, reply), position: withheld ? 0 : position }),
      following: reply.ending === null,
      playing: false,
    };
  });
}

function continueFrom(place: Place): string {
  server();
  requireIdle();
  const { turn, reply, address } = place;
  const { turns } = getState().chat;
  const kept = [...turns.slice(0, turns.indexOf(turn)), { ...turn, chosen: turn.replies.indexOf(reply) }];
  if (kept.length === turns.length) {
    show(place);
    setState((state) => withChat(state, { turns: kept }));
    return `The chat goes on from reply ${address}. Its text is kept, and any change to its thoughts is not.`;
  }
  setState((state) => turnTo(state, kept));
  return `The chat goes on from reply ${address}. \`chats ${getState().chat.earlier.length}\` brings back the later turns.`;
}

/** A replay has the activations of one reply only. */
export function explorable({ connection, chat }: Pick<State, "connection" | "chat">, reply: Reply): boolean {
  return connection !== "replay" || chosenOf(chat.turns.at(-1)) === reply;
}

export async function exploreReply({ reply }: Place): Promise<string> {
  const state = getState();
  if (isWithheld(state, reply))
    throw offering("That reply is held back until it has played to its end.", "Show it now", "hold off");
  if (!explorable(state, reply))
    throw new Refusal("This replay holds the activations of the last turn's chosen reply only.");
  if (state.connection !== "replay") await restore(reply.recording).then(() => adopt(reply.recording));
  const last = (getState().loaded?.info.n_positions ?? 1) - 1;
  const position = reply.recording === state.chat.shown ? Math.min(last, playheadOf(state)) : last;
  setState((now) => ({ ...toScene(now), position }));
  return "";
}

export const titleOf = (turns: Turn[]): string =>
  `${shorten(oneLine([turns[0]?.user ?? ""]), 40)} (${plural(turns.length, "turn")})`;

export const chatCommands: Command[] = [
  {
    name: "chat",
    group,
    usage: 'chat "<text>" [--max_tokens N] [--temperature T] [--seed N] | chat new',
    summary: "Send a message, and watch the lens as the model reads it and replies. `chat new` puts the chat aside.",
    flags,
    complete: atFirst(["new"]),
    async run(args) {
      const bare = args.peek()?.quoted === false;
      const text = args.text("a message");
      args.end();
      if (bare && text === "new") {
        server();
        requireIdle();
        setState((state) => turnTo(state, []));
        return "";
      }
      if (!text.trim()) throw new Refusal("The message is empty. Type something to send.");
      return replyText(await send(text, samplingOf(args, getState().chat.sampling)));
    },
  },
  {
    name: "sampling",
    group,
    usage: "sampling [--max_tokens N] [--temperature T] [--seed N]",
    summary: "Set how the next replies are sampled. The seed also draws a control's random direction.",
    flags,
    run(args) {
      args.end();
      const sampling = samplingOf(args, getState().chat.sampling);
      setState((state) => withChat(state, { sampling }));
      return `Up to ${plural(sampling.max_tokens, "token")}, temperature ${sampling.temperature}, seed ${sampling.seed}.`;
    },
  },
  {
    name: "thinking",
    group,
    usage: "thinking [off|on|low|medium|high]",
    summary: "Set how much a reasoning model thinks before it answers, in Chat and with --chat. At first, the least.",
    workspace: () => null,
    complete: (typed, { status }) => (typed.length ? [] : (status?.thinking.map(({ name }) => name) ?? [])),
    run(args) {
      const model = requireModel();
      const names = getState().status?.thinking.map(({ name }) => name) ?? [];
      if (!names.length) throw new Refusal(`${model.id} has no chat template with a switch for thinking.`);
      if (args.left) {
        const thinking = args.choice("a choice that this model offers", names);
        args.end();
        setState((state) => withChat(state, { thinking }));
      }
      return `Thinking is ${thinkingOf(getState())?.name} for the next replies.`;
    },
  },
  {
    name: "reply",
    group,
    usage: "reply [<turn>.<n> [continue|explore]]",
    summary:
      "List the replies, or show one. `continue` lets the chat go on from it, and `explore` opens it in Explore.",
    complete: (typed, { chat }) =>
      [placesOf(chat.turns).map(({ address }) => address), ["continue", "explore"]][typed.length] ?? [],
    run(args) {
      const state = getState();
      const { reply: shown } = requireChat(state);
      const line = ({ reply, address }: Place) =>
        `${reply === shown ? "*" : " "} ${address} ${reply.kind.padEnd(9)}${shorten(oneLine([gistOf(reply)]), 32)}`;
      if (!args.left) return placesOf(state.chat.turns).map(line).join("\n");
      const place = placeAt(args.next("a reply"));
      const action = args.left ? args.choice("something to do with a reply", ["continue", "explore"]) : null;
      args.end();
      if (action) return action === "explore" ? exploreReply(place) : continueFrom(place);
      show(place);
      return "";
    },
  },
  {
    name: "chats",
    group,
    usage: "chats [<n>]",
    summary: "List the chats that were put aside, or go back to one.",
    run(args) {
      const { earlier } = getState().chat;
      if (!args.left)
        return earlier.map((turns, index) => `${index + 1}  ${titleOf(turns)}`).join("\n") || "No earlier chats.";
      if (!earlier.length) throw new Refusal("No chat has been put aside. `chat new` does that.");
      const index = wholeIn(args.next("a chat"), "The chat's number", 1, earlier.length) - 1;
      args.end();
      requireIdle();
      setState((state) => turnTo(state, earlier[index] ?? [], earlier.toSpliced(index, 1)));
      return "";
    },
  },
];
