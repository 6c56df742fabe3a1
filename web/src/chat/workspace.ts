import { plural } from "../charts/text";
import { shownIn } from "../shell/commands/registry";
import { getState, setState, store } from "../shell/state/store";
import { SCRIPT_EXPORT, type Workspace } from "../shell/workspaces";
import { Chat } from "./Chat";
import { ChatBar } from "./ChatBar";
import { chatCommands } from "./commands/chat";
import { chatExporter } from "./commands/exports";
import { lensCommands } from "./commands/lenses";
import { thoughtCommands } from "./commands/thoughts";
import { chatKeys } from "./keys";
import { ChatPanel } from "./panel/ChatPanel";
import { chatFields, followChatLink } from "./state/link";
import { chatQueries, wordsSettled } from "./state/listening";
import { keepPace } from "./state/pace";
import { chatOfReplay } from "./state/reducers";
import { placesOf, requireChat, shownPlace } from "./state/select";
import { chatTrack } from "./state/track";
import { saved, transient } from "./state/types";

import type { FitRequest } from "../api/messages.generated";
import { runDueControl, stopReply } from "./state/speaking";

export const chat: Workspace = {
  name: "chat",
  title: "Chat",
  question: "What is it about to say, and what if I change that?",
  Bar: ChatBar,
  liveOnly: false,
  Stage: Chat,
  Panel: ChatPanel,
  keys: chatKeys,
  commands: shownIn("chat", [...chatCommands, ...lensCommands, ...thoughtCommands]),
  exporters: [chatExporter],
  exports: [{ title: "Replay of this chat (HTML)", line: "export chat" }, SCRIPT_EXPORT],
  script({ status }) {
    const { fit, model } = status ?? {};
    if (fit?.state !== "complete" || !fit.total || !model) return {};
    const job = { type: "fit", lens: fit.subject as FitRequest["lens"], prompts: fit.total } as const;
    return { tasks: [{ model: model.id, revision: model.revision, dtype: model.dtype, job }] };
  },
  saved,
  transient,
  timeline: { fields: ["chat", "heard", "following"], track: chatTrack, refuse: requireChat },
  link: { write: chatFields, follow: followChatLink },
  start() {
    keepPace();
    store.subscribe(() => runDueControl(getState()));
  },
  stop: stopReply,
  queries: chatQueries,
  ready: () => wordsSettled("any"),
  settled: () => wordsSettled("any"),
  onReplay({ chat, info }) {
    if (chat) setState(chatOfReplay(chat, info.model.id));
  },
  onWork: () => setState(({ recommended }) => ({ ...transient, recommended })),
  refers: ({ chat }) => ({
    recordings: placesOf([...chat.earlier.flat(), ...chat.turns]).map(({ reply }) => reply.recording),
    images: [...chat.earlier.flat(), ...chat.turns].flatMap(({ images = [] }) => images),
  }),
  topic: ({ chat }) => (chat.turns[0] ?? chat.earlier.at(-1)?.[0])?.user ?? chat.draft,
  summary({ chat }) {
    const chats = chat.earlier.length + (chat.turns.length ? 1 : 0);
    return chats ? plural(chats, "chat") : null;
  },
  foreign(state) {
    const model = shownPlace(state)?.reply.model;
    return model && model !== state.status?.model?.id ? { noun: "reply", model } : null;
  },
};
